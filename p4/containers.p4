// The payload fills half of the chip's header containers. Ingress has 48 of 32 bits, too few for
// all 64 values, so the back half goes into pairs of 16 bits. Saying so spares a long search.

#define QUOTE(text) #text
#define PLACE_VALUE(v) \
    @pa_container_size("ingress", QUOTE(hdr.front.v), 32) \
    @pa_container_size("ingress", QUOTE(hdr.back.v), 16, 16)

EACH_VALUE(PLACE_VALUE)
