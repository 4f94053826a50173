"""From packets to frames, with an eye on damage."""

from typing import TYPE_CHECKING, Any

from streammix.media.video.structure import is_spoilt
from streammix.media.video.track import Track, time_of

if TYPE_CHECKING:
    from av import Packet, VideoFrame

_HEVC_LAYERS_BYTE = 21  # in an hvcC record


class Codec:
    """Decodes within the limit on pixels, and raises ValueError for a damaged packet or frame."""

    def __init__(self, track: Track, most_pixels: int) -> None:
        self._track = track
        self._context = track.stream.codec_context
        self._most_pixels = most_pixels
        self._check_size(self._context.height, self._context.width)
        self._context.options = pixel_limit(most_pixels)
        if self._context.name == "h264":
            self._context.options["strict"] = "strict"  # or it may drop frames while it learns their order
        else:
            self._context.options["err_detect"] = "crccheck+explode"  # H.264 marks its frames instead
        self._can_skip = _can_skip(self._context.name, self._context.extradata or b"")

    def decode(self, packet: "Packet[Any]", is_wanted: bool = True) -> list["VideoFrame"]:
        """The frames that come out now, which may be those of earlier packets. They are yet to be checked."""
        if is_spoilt(bytes(packet), self._context.name):
            raise self.damage_at(time_of(packet))
        if self._can_skip:
            self._context.skip_frame = "DEFAULT" if is_wanted else "NONREF"
        return self._context.decode(_unflagged(packet) if packet.is_discard else packet)

    def drain(self) -> list["VideoFrame"]:
        """The frames that it has held back. After this it can begin at another keyframe."""
        frames = self._context.decode(None)
        self.reset()
        return frames

    def reset(self) -> None:
        self._context.flush_buffers()

    def check(self, frame: "VideoFrame", time: int) -> None:
        if frame.is_corrupt:
            raise self.damage_at(time)
        self._check_size(frame.height, frame.width)

    def damage_at(self, time: int) -> ValueError:
        return ValueError(f"the frame at {(time - self._track.origin) * self._track.tick:.2f} s is damaged")

    def _check_size(self, height: int, width: int) -> None:
        if height * width > self._most_pixels:
            raise ValueError(
                f"its frames have {width:,} x {height:,} pixels, over {self._most_pixels:,}; the shards' "
                "Limits(image_pixels=...) allows more"
            )


def pixel_limit(most_pixels: int) -> dict[str, str]:
    """FFmpeg counts the padding of its rows, so its limit only stops a header that lies from costing memory."""
    return {"max_pixels": str(min(2 * most_pixels + (1 << 16), 2**31 - 1))}


def _unflagged(packet: "Packet[Any]") -> "Packet[Any]":
    """FFmpeg drops a frame that an edit list hides, and with it any sign of damage."""
    from av import Packet

    copied: Packet[Any] = Packet(bytes(packet))
    copied.pts = packet.pts
    for side_data in packet.iter_sidedata():
        copied.set_sidedata(side_data)
    return copied


def _can_skip(codec: str, extradata: bytes) -> bool:
    """Whether the frames that FFmpeg takes for unreferenced are so. In HEVC, a higher temporal layer may use them."""
    if codec == "hevc":
        return len(extradata) > _HEVC_LAYERS_BYTE and extradata[_HEVC_LAYERS_BYTE] >> 3 & 7 == 1
    return codec == "h264"
