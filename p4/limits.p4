// Sizes and fixed numbers. src/tools/tofino/limits.rs has the same ones, and a test holds the two together.

const int PAYLOAD_BYTES = 256;
const int SLOTS = 8192;
const int POOL_SIZE = 2 * SLOTS;
const int QUEUE_PAIRS_PER_WORKER = 512;

// A user's sender may size its tables with these two, so they keep SwitchML's spelling.
const int max_num_workers = 32;
const int max_num_queue_pairs = max_num_workers * QUEUE_PAIRS_PER_WORKER;

// Multicast groups. Each worker also has a group of its own, which the `workers` table names.
const bit<16> FLOOD_GROUP = 1;
const bit<16> JOB_GROUP = 2;

// The replication id of flooded frames. A worker's is its rank.
const bit<16> FLOOD_RID = 0xffff;

// The recirculation port's number within a pipe.
const bit<9> RECIRCULATION_PORT = 68;
const bit<9> PORT_IN_PIPE = 0x7f;

// Set in every cursor that continues or starts a message; the bits below it are the pool index.
const bit<32> IN_MESSAGE = 0x8000;
