#!/bin/sh
# Stands in for bf-p4c in a test of p4/build.sh: its "binary" is the sender beside the program.
set -eu
[ "$1 $2 $3 $4 $5" = '--target tofino --arch tna -o' ]
mkdir -p "$6/pipe"
cp "$(dirname "$7")/rdma_sender.p4" "$6/pipe/tofino.bin"
