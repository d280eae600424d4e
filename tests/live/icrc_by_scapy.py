"""Prints how many RoCE frames of a capture scapy reads, and how many of their ICRCs it disputes."""

import sys

from scapy.contrib.roce import BTH
from scapy.utils import PcapReader

frames = wrong = 0
for frame in PcapReader(sys.argv[1]):
    if BTH in frame:
        frames += 1
        wrong += frame[BTH].compute_icrc(b"") != bytes(frame)[-4:]
print(frames, wrong)
