"""Look into a stored state, for the tests of the format itself."""

import base64
import json
import zlib


def opened(stored):
    """Its text as plain JSON data, without the tables of shards."""
    _, body = json.loads(zlib.decompress(base64.b64decode(stored["state"].partition(".")[0])))
    body.pop("tables", None)
    return body


def closed(body, step=None):
    """A stored state with this body, whatever that holds."""
    step = body["step"] if step is None else step
    text = base64.b64encode(zlib.compress(json.dumps([step, body]).encode())).decode()
    return {"format": 3, "step": step, "state": text}
