"""The service's names for functions of `shared_memory`, until it imports them from there."""

from streammix.shared_memory.handover import allocate_bytes as room_for
from streammix.shared_memory.tensors import offer_stacked, stack

__all__ = ["offer_stacked", "room_for", "stack"]
