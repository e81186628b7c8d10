/* Turning a chunk's raw bytes into their stored form and back.
 *
 * A stored form describes itself given its codec number and raw size, so a chunk written under one
 * dtype reads under any other. It is never larger than the raw bytes. */
#ifndef ENGINE_CHUNK_CODEC_H
#define ENGINE_CHUNK_CODEC_H

#include <chunkpoint/backend.h>
#include <chunkpoint/chunkpoint.h>
#include <stdbool.h>

enum codec_id {
    CODEC_RAW = 0,
    CODEC_ZSTD = 1,   /* one zstd frame */
    CODEC_PLANES = 2, /* byte planes, each raw, one repeated byte or a zstd frame */
    CODEC_TIERS = 3,  /* byte planes, each raw, one repeated byte or coded in tiers */
    CODEC_COUNT
};

enum {
    CODEC_MAX_RAW_BYTES = 1 << 20,
    CODEC_MAX_PARTS = 12
};

/* One thread's contexts and scratch space, reused from chunk to chunk. */
struct coder;

int coder_new(struct coder **out);
void coder_free(struct coder *coder);

/* The stored form is the concatenation of `parts`, which point into the coder or the raw bytes and
 * last until the coder's next use. */
struct encoded {
    enum codec_id codec;
    size_t size;
    size_t part_count;
    ckpt_bytes parts[CODEC_MAX_PARTS];
    bool is_finite; /* the coding happened to show that there is no NaN or infinity */
};

/* Where the stored form is to end up. A form that is made in one pass is written straight there,
 * unless `claim` gives NULL. It is called at most once, for a little more than the raw size. */
struct coder_room {
    int (*claim)(void *arg, uint8_t **bytes, size_t size);
    void *arg;
};

/* `dtype` says how the bytes are likely to be structured; CKPT_DTYPE_NONE is a blob or a file. The
 * bytes may have any alignment and any size from 1 to CODEC_MAX_RAW_BYTES. `room` may be NULL. */
int coder_encode(struct coder *coder, struct encoded *out, ckpt_dtype dtype, const void *raw,
                 size_t raw_size, const struct coder_room *room);

/* Fills exactly `raw_size` bytes. `stored` is untrusted: anything malformed gives CKPT_ECORRUPT,
 * and an unknown codec CKPT_EVERSION. The caller checks the result against the chunk's checksum. */
int coder_decode(struct coder *coder, void *raw, size_t raw_size, unsigned codec,
                 const void *stored, size_t stored_size);

#endif
