"""Read byte ranges of files on disks, in buckets and on web servers.

`store.Store` is the way in. A read goes through these, from the top down:

    cache.py                      the disk cache, if the user asked for one
    copies.py                     local copies of the files whose server ignores ranges
    retries.py                    further attempts after a transient fault, as `faults.py` tells them
    hedging.py                    a second request beside a slow one, and the end of one that stalls
    backends.py                   one attempt: see also http.py, clouds.py, hub.py and synchronous.py

`listing.py` looks up the paths, folders and patterns that a user gave. `ranged_file.py` makes a file object of a range.
"""
