"""Writes the cases that are told here as stories. It never runs aggswitch."""

import itertools
import random
import struct

import numpy as np
from frames import FIRST, LAST_IMMEDIATE, SWITCH, Case, Host, QueuePair, ethernet, merged
from native import (
    MISMATCH,
    PROBE,
    REQUEST,
    Chunk,
    Job,
    RoceWorker,
    UdpWorker,
    bitmap,
    message,
)
from scapy.layers.inet import ICMP, IP
from scapy.layers.l2 import ARP, Ether
from scapy.packet import Packet

RANKS = range(3)


def collectives(name: str, transport: type[UdpWorker | RoceWorker]) -> Case:
    """Every collective, with no faults."""
    case, rng = Case(name), random.Random(1)
    job, sequences = Job(case, transport), itertools.count()

    def call(chunk: Chunk, bodies: list[bytes], order: tuple[int, ...] = (2, 0, 1)) -> None:
        sequence = next(sequences)
        for rank in order:
            job.request(rank, sequence, chunk, bodies[rank])

    def floats(dtype: str, count: int) -> list[bytes]:
        return [
            np.array([rng.uniform(-9, 9) for _ in range(count)], dtype).tobytes() for _ in RANKS
        ]

    # A sum that rounds differently in another order gives the same bits in every order of arrival.
    for order in itertools.permutations(RANKS):
        call(
            Chunk("allreduce", 4, 4, dtype="f4"),
            [struct.pack("<f", x) for x in (1e8, 1, -1e8)],
            order,
        )
    call(Chunk("allreduce", 500, 472, dtype="f4"), floats("f4", 118))
    call(Chunk("allreduce", 500, 28, 472, dtype="f4"), floats("f4", 7))
    call(Chunk("allreduce", 202, 202, dtype="f2", op="avg"), floats("f2", 101))
    call(Chunk("reduce", 40, 40, dtype="i8", op="max", root=1), [rng.randbytes(40) for _ in RANKS])
    call(Chunk("broadcast", 13, 13, root=2), [b"", b"", rng.randbytes(13)])
    call(Chunk("allgather", 300, 472), [rng.randbytes(300), rng.randbytes(172), b""])
    call(Chunk("allgather", 300, 428, 472), [b"", rng.randbytes(128), rng.randbytes(300)])
    call(Chunk("reduce-scatter", 10, 30, dtype="i2", op="xor"), [rng.randbytes(30) for _ in RANKS])
    call(Chunk("all-to-all", 7, 7), [rng.randbytes(14) for _ in RANKS])
    call(Chunk("barrier"), [b""] * 3)

    # Rank 0 sends two requests as one super-frame, with the shorter last.
    chunks = [Chunk("allreduce", 600, *place, dtype="i4") for place in ((472, 0), (128, 472))]
    requests = [(next(sequences), chunk, rng.randbytes(chunk.span)) for chunk in chunks]
    for rank, request in itertools.product((1, 2), requests):
        job.request(rank, *request)
    payloads = [message(REQUEST, 0, sequence, body, chunk) for sequence, chunk, body in requests]
    case.receives(merged([job.workers[0].up(payload, i) for i, payload in enumerate(payloads)]))
    for request in requests:
        job.hold(0, *request)
    return case


def native_faults() -> Case:
    """Strangers, damage, copies, loss both ways, and ranks that disagree."""
    case = Case("native-faults")
    job = Job(case, RoceWorker)
    chunk, one, poison = Chunk("allreduce", 4, 4, dtype="i4"), b"\1\0\0\0", b"\xff" * 4
    up = job.workers[0].up

    # None of these counts: a wrong key, ICRC, CRC, length and sender, and a jump past the window.
    case.receives(up(message(REQUEST, 0, 0, poison, chunk, key=1)))
    case.receives(up(message(REQUEST, 0, 0, poison, chunk))[:-4] + bytes(4))
    case.receives(up(message(REQUEST, 0, 0, poison, chunk)[:-4] + bytes(4)))
    case.receives(up(message(REQUEST, 0, 0, poison * 2, chunk)))
    case.receives(up(message(REQUEST, 1, 0, poison, chunk)))
    case.receives(up(message(REQUEST, 0, 800, poison, chunk)))
    # Nor does a second request, before the answer or after it.
    for rank, body in ((0, one), (0, poison), (1, one), (2, one), (1, poison)):
        job.request(rank, 0, chunk, body)

    # Rank 2 loses request 1, which the switch sees from request 2.
    for rank, sequence in ((0, 1), (1, 1), (2, 2)):
        job.request(rank, sequence, chunk, one)
    job.report(2, base=1, probe=0, missing=bitmap(0), waiting_for=bitmap(2))
    job.request(2, 1, chunk, one)

    # Rank 0 loses answer 1, whose serial is 2, and asks after requests 1 and 2.
    job.request(0, 2, chunk, one)
    case.receives(up(message(PROBE, 0, 1, struct.pack("<IH", 1, 2) + bitmap(0, 1))))
    job.tell(0, job.answers[1][0])
    job.report(0, base=1, probe=1, missing=bitmap(), waiting_for=bitmap(1))

    # Rank 1 has another type in mind, and everyone is told what it and the first to ask said.
    other = Chunk("allreduce", 4, 4, dtype="f4")
    case.receives(job.workers[1].up(message(REQUEST, 1, 2, one, other)))
    sides = struct.pack("<2H", 2, 1) + chunk.descriptor(REQUEST) + other.descriptor(REQUEST)
    for rank in RANKS:
        job.tell(rank, message(MISMATCH, rank, 0, sides))
    return case


def arp_and_ping() -> Case:
    """The switch answers for its own address, on the asker's VLAN, and for no other."""
    case, data = Case("arp-ping"), bytes(range(57))

    def who_has(host: Host, ip: str) -> Packet:
        frame = ethernet(host, SWITCH) / ARP(hwsrc=host.mac, psrc=host.ip, pdst=ip)
        frame[Ether].dst = "ff:ff:ff:ff:ff:ff"
        return frame

    def echo(
        source: Host, target: Host, kind: str, ip_id: int, checksum: int | None = None
    ) -> Packet:
        ip = IP(src=source.ip, dst=target.ip, id=ip_id)
        return ethernet(source, target) / ip / ICMP(type=kind, id=77, seq=5, chksum=checksum) / data

    for host in (Host(1), Host(2, vlan=7)):
        case.receives(bytes(who_has(host, SWITCH.ip)).ljust(60, b"\0"))
        reply = ARP(op="is-at", hwsrc=SWITCH.mac, psrc=SWITCH.ip, hwdst=host.mac, pdst=host.ip)
        case.sends(ethernet(SWITCH, host) / reply)
        case.receives(echo(host, SWITCH, "echo-request", 4321))
        case.sends(echo(SWITCH, host, "echo-reply", 0))
    case.receives(who_has(Host(1), Host(2).ip))
    case.receives(echo(Host(1), Host(2), "echo-request", 1))
    case.receives(echo(Host(1), SWITCH, "echo-reply", 1))
    case.receives(echo(Host(1), SWITCH, "echo-request", 1, checksum=0xBAD))
    return case


def resend_holdoff() -> Case:
    """A stock resend is answered only 20 ms or more after that worker's last answer."""
    case, rng = Case("roce-resend-holdoff"), random.Random(2)
    case.table("job", protocol='"switchml-roce"', packet_size=256, message_size=512)
    hosts, address = [Host(1), Host(2)], 1 << 44
    ups = [QueuePair(host, SWITCH, r, 0x80_0000 | r << 16, 50) for r, host in enumerate(hosts)]
    downs = [QueuePair(SWITCH, host, r, 17, 100 * r) for r, host in enumerate(hosts)]
    for rank, host in enumerate(hosts):
        case.worker(host, rkey=700 + rank, qpns=[17], psns=[downs[rank].psn])
    values = [np.frombuffer(rng.randbytes(512), ">i4") for _ in hosts]

    def packets(queue_pair: QueuePair, rkey: int, exponents: bytes, data: bytes) -> list[bytes]:
        halves = ((FIRST, data[:256]), (LAST_IMMEDIATE, data[256:]))
        reth = (address, rkey, 512)
        return [queue_pair.write(op, reth, b"\1\0" + exponents, half) for op, half in halves]

    def send(rank: int, after: int) -> None:
        first, last = packets(ups[rank], 0, (b"\3\xfe", b"\xff\1")[rank], values[rank].tobytes())
        case.receives(first, after)
        case.receives(last, 0)

    def answer(rank: int) -> None:
        total = (values[0] + values[1]).astype(">i4").tobytes()
        for frame in packets(downs[rank], 700 + rank, b"\3\1", total):
            case.sends(frame)

    send(0, after=0)
    send(1, after=1_000)
    answer(0)
    answer(1)
    send(0, after=10_000)  # crossed the answer
    send(0, after=11_000)  # the dropped one did not restart the hold-off
    answer(0)
    send(1, after=1_000)  # each worker has its own
    answer(1)
    send(0, after=18_000)  # an answered one did restart it
    return case


if __name__ == "__main__":
    collectives("native-roce", RoceWorker).save()
    collectives("native-udp", UdpWorker).save()
    native_faults().save()
    arp_and_ping().save()
    resend_holdoff().save()
