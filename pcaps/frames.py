"""Builds frames with scapy, which computes every length, checksum and ICRC, and saves a case."""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Dot1Q, Ether
from scapy.packet import Packet

ROCE_PORT = 4791
FIRST, LAST_IMMEDIATE, ONLY_IMMEDIATE = 0x26, 0x29, 0x2B


@dataclass(frozen=True)
class Host:
    """A host whose MAC and IP end in `number`."""

    number: int
    vlan: int | None = None

    @property
    def mac(self) -> str:
        """Its Ethernet address."""
        return f"02:00:00:00:00:{self.number:02x}"

    @property
    def ip(self) -> str:
        """Its IP address."""
        return f"198.18.0.{self.number}"


SWITCH = Host(254)


def ethernet(source: Host, target: Host) -> Packet:
    """An Ethernet header, with the tag of whichever host has one."""
    header = Ether(src=source.mac, dst=target.mac)
    vlan = source.vlan or target.vlan
    return header / Dot1Q(vlan=vlan) if vlan else header


def udp(source: Host, target: Host, ports: tuple[int, int], **ip_fields: Any) -> Packet:
    """The headers up to UDP's, which has no checksum."""
    ip = IP(src=source.ip, dst=target.ip, **{"id": 0, **ip_fields})
    return ethernet(source, target) / ip / UDP(sport=ports[0], dport=ports[1], chksum=0)


@dataclass
class QueuePair:
    """The sending side of a queue pair."""

    source: Host
    target: Host
    rank: int
    qpn: int
    psn: int

    def write(
        self,
        opcode: int,
        reth: tuple[int, int, int],
        immediate: bytes,
        payload: bytes,
        ip_id: int = 1,
    ) -> bytes:
        """The next packet of a UC write. `reth` is the address, the rkey and the length."""
        headers = struct.pack(">QII", *reth) if opcode != LAST_IMMEDIATE else b""
        headers += immediate if opcode != FIRST else b""
        pad = -len(payload) % 4
        bth = BTH(opcode=opcode, migreq=1, padcount=pad, dqpn=self.qpn, psn=self.psn)
        self.psn = (self.psn + 1) % (1 << 24)
        ports = (0x8000 + self.rank, ROCE_PORT)
        envelope = udp(self.source, self.target, ports, tos=2, id=ip_id, flags="DF")
        return bytes(envelope / bth / (headers + payload + bytes(pad)))


def merged(frames: list[bytes]) -> bytes:
    """The super-frame that segmentation offload would cut into these untagged frames."""
    first = Ether(frames[0][:42])
    del first[IP].len, first[IP].chksum, first[UDP].len
    return bytes(first / b"".join(frame[42:] for frame in frames))


@dataclass
class Case:
    """A config, what the switch receives, and what it must send."""

    name: str
    config: str = f'[switch]\nmac = "{SWITCH.mac}"\nip = "{SWITCH.ip}"\n'
    microseconds: int = 0
    files: dict[str, bytes] = field(default_factory=lambda: {"in.pcap": b"", "out.pcap": b""})

    def table(self, name: str, **keys: object) -> None:
        """Adds a table to the config. Values are written as they are."""
        self.config += f"\n[[{name}]]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items())

    def worker(self, host: Host, **keys: object) -> None:
        """Adds a worker to the last job."""
        self.table("job.worker", mac=f'"{host.mac}"', ip=f'"{host.ip}"', **keys)

    def receives(self, frame: bytes | Packet, after: int = 10) -> None:
        """The switch receives `frame`, so many microseconds after the last."""
        self.microseconds += after
        self._record("in.pcap", bytes(frame))

    def sends(self, frame: bytes | Packet) -> None:
        """The switch must send `frame`."""
        self._record("out.pcap", bytes(frame))

    def _record(self, file: str, frame: bytes) -> None:
        time = divmod(self.microseconds, 1_000_000)
        self.files[file] += struct.pack("<4I", *time, len(frame), len(frame)) + frame

    def save(self) -> None:
        """Writes the case's folder."""
        folder = Path(__file__).with_name(self.name)
        folder.mkdir(exist_ok=True)
        (folder / "switch.toml").write_text(self.config)
        header = struct.pack("<IHH4I", 0xA1B2C3D4, 2, 4, 0, 0, 262_144, 1)
        for name, records in self.files.items():
            (folder / name).write_bytes(header + records)
