"""A model of the native dialect of docs/protocol.md, which shares no code with the switch."""

import functools
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from frames import ONLY_IMMEDIATE, SWITCH, Case, Host, QueuePair, udp

KEY = 0xFEDC_BA98_7654_3210
SWITCH_QPN, SWITCH_PORT = 0x40_0000, 50099
MESSAGE_SIZE, WINDOW, RING_ENTRIES = 512, 4, 4
REQUEST, PROBE, ANSWER, REPORT, MISMATCH = 1, 2, 9, 10, 13
COLLECTIVES = [
    "allreduce",
    "reduce",
    "broadcast",
    "allgather",
    "reduce-scatter",
    "all-to-all",
    "barrier",
]
OPERATIONS = ["sum", "avg", "prod", "min", "max", "and", "or", "xor"]
TYPES = ["i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "bf16", "f4", "f8"]


@dataclass(frozen=True)
class Chunk:
    """`span` bytes at `offset` of a call whose blocks are `length` bytes long."""

    collective: str
    length: int = 0
    span: int = 0
    offset: int = 0
    dtype: str = "u1"
    op: str = "sum"
    root: int = 0

    def descriptor(self, kind: int) -> bytes:
        """The second half of a header."""
        codes = kind | COLLECTIVES.index(self.collective) << 4
        codes |= OPERATIONS.index(self.op) << 7 | TYPES.index(self.dtype) << 10
        place = self.length.to_bytes(5, "little") + self.offset.to_bytes(5, "little")
        return struct.pack("<3H", codes, self.root, self.span) + place

    def share(self, rank: int) -> slice:
        """The part of the chunk that lies in `rank`'s block."""
        start, stop = (max(self.length * block - self.offset, 0) for block in (rank, rank + 1))
        return slice(min(start, self.span), min(stop, self.span))

    def reduced(self, bodies: list[bytes]) -> bytes:
        """The bodies folded in rank order, with f16 in f32."""
        wide = "f4" if self.dtype == "f2" else self.dtype
        fold = {"sum": np.add, "avg": np.add, "max": np.maximum, "xor": np.bitwise_xor}[self.op]
        arrays = [np.frombuffer(body, self.dtype).astype(wide) for body in bodies]
        result = functools.reduce(fold, arrays)
        if self.op == "avg":
            result = result / np.float32(len(bodies))
        return bytes(result.astype(self.dtype).tobytes())

    def answer(self, rank: int, bodies: list[bytes]) -> bytes:
        """The body of `rank`'s answer, given those of all requests."""
        match self.collective:
            case "allreduce":
                return self.reduced(bodies)
            case "reduce":
                return self.reduced(bodies) if rank == self.root else b""
            case "reduce-scatter":
                return self.reduced(bodies)[self.share(rank)]
            case "all-to-all":
                # No rank has a piece for itself, so the pieces for later ranks move down by one.
                places = {
                    s: (rank - (rank > s)) * self.span for s in range(len(bodies)) if s != rank
                }
                return b"".join(bodies[s][at : at + self.span] for s, at in places.items())
        return b"" if len(bodies[rank]) == self.span else b"".join(bodies)


def message(
    kind: int, rank: int, sequence: int, body: bytes, chunk: Chunk | None = None, key: int = KEY
) -> bytes:
    """A header, a body and their CRC."""
    covered = struct.pack("<Q", key) + sequence.to_bytes(6, "little") + struct.pack("<H", rank)
    covered += (chunk.descriptor(kind) if chunk else struct.pack("<H14x", kind)) + body
    return covered + struct.pack("<I", zlib.crc32(covered))


def bitmap(*members: int) -> bytes:
    """A set of numbers below 1,024."""
    return sum(1 << member for member in members).to_bytes(128, "little")


class UdpWorker:
    """Frames messages to and from a worker on a UDP socket."""

    def __init__(self, case: Case, rank: int, host: Host) -> None:
        self.host, self.port = host, 40_000 + rank
        case.worker(host, port=self.port, **({"vlan": host.vlan} if host.vlan else {}))

    def up(self, payload: bytes, segment: int = 0) -> bytes:
        """The frame that takes `payload` to the switch."""
        return bytes(udp(self.host, SWITCH, (self.port, SWITCH_PORT), id=segment) / payload)

    def down(self, payload: bytes) -> bytes:
        """The frame that takes `payload` to the worker."""
        return bytes(udp(SWITCH, self.host, (SWITCH_PORT, self.port)) / payload)


class RoceWorker:
    """Frames messages to and from a worker with a queue pair and a ring of buffers."""

    def __init__(self, case: Case, rank: int, host: Host) -> None:
        self.rkey, self.address, self.sent = 0x100 + rank, 0x7F00_0000_0000 + (rank << 20), 0
        self.to_switch = QueuePair(host, SWITCH, rank, SWITCH_QPN, 0)
        self.to_worker = QueuePair(SWITCH, host, rank, 17 + rank, 0xFF_FFFA)
        case.worker(
            host,
            rkey=hex(self.rkey),
            qpns=[self.to_worker.qpn],
            psns=[self.to_worker.psn],
            address=hex(self.address),
            entries=RING_ENTRIES,
            **({"vlan": host.vlan} if host.vlan else {}),
        )

    def up(self, payload: bytes, segment: int = 0) -> bytes:
        """The frame that takes `payload` to the switch."""
        reth = (0, 0, len(payload))
        return self.to_switch.write(ONLY_IMMEDIATE, reth, bytes(4), payload, 1 + segment)

    def down(self, payload: bytes) -> bytes:
        """The frame that writes `payload` to the ring's next entry."""
        entry = self.sent % RING_ENTRIES
        self.sent += 1
        reth = (self.address + entry * MESSAGE_SIZE, self.rkey, len(payload))
        return self.to_worker.write(ONLY_IMMEDIATE, reth, entry.to_bytes(4, "big"), payload)


class Job:
    """A native job of three ranks, the last on a VLAN."""

    def __init__(self, case: Case, transport: type[UdpWorker | RoceWorker]) -> None:
        case.table(
            "job", protocol='"native"', key=hex(KEY), message_size=MESSAGE_SIZE, window=WINDOW
        )
        hosts = [Host(1), Host(2), Host(3, vlan=7)]
        self.case = case
        self.workers = [transport(case, rank, host) for rank, host in enumerate(hosts)]
        self.held: dict[int, dict[int, bytes]] = {}
        self.answers: dict[int, list[bytes]] = {}

    def tell(self, rank: int, payload: bytes) -> None:
        """The switch sends `rank` a message."""
        self.case.sends(self.workers[rank].down(payload))

    def request(self, rank: int, sequence: int, chunk: Chunk, body: bytes = b"") -> None:
        """The switch receives a request in a frame of its own."""
        self.case.receives(self.workers[rank].up(message(REQUEST, rank, sequence, body, chunk)))
        self.hold(rank, sequence, chunk, body)

    def hold(self, rank: int, sequence: int, chunk: Chunk, body: bytes) -> None:
        """Only a rank's first request counts, and the last rank's has everyone answered."""
        held = self.held.setdefault(sequence, {})
        held.setdefault(rank, body)
        if len(held) == len(self.workers) and sequence not in self.answers:
            bodies, serial = [held[rank] for rank in sorted(held)], len(self.answers) + 1
            self.answers[sequence] = [
                message(ANSWER, serial, sequence, chunk.answer(rank, bodies), chunk)
                for rank in sorted(held)
            ]
            for receiver, answer in enumerate(self.answers[sequence]):
                self.tell(receiver, answer)

    def report(self, rank: int, base: int, probe: int, missing: bytes, waiting_for: bytes) -> None:
        """The switch sends `rank` a report."""
        body = struct.pack("<IH", probe, len(self.answers)) + missing + waiting_for
        self.tell(rank, message(REPORT, rank, base, body))
