/* Choosing, writing and reading the stored forms of docs/format.md.
 *
 * In trained weights only the exponents are predictable, and only one at a time. So tensors are
 * split into byte planes, a sample of each plane says whether it is worth any work, and those that
 * are get tiers. Where those fit badly, zstd's Huffman coder takes their place. */
#include "engine/chunk/codec.h"

#include "base/buffer.h"
#include "engine/chunk/tier_choice.h"

#include <math.h>
#include <string.h>
#include <zstd.h>

enum {
    SMALLEST_CODED = 64, /* fewer bytes would not repay a frame's header */
    HEADER_FIXED = 2,    /* the width and the rotation */
    PLANE_SIZE_BYTES = 4,

    /* Planes a power of two apart would compete for the same cache sets. */
    PLANE_SKEW = 320,
    PLANES_BYTES = CODEC_MAX_RAW_BYTES + PLANES_MAX * 2 * PLANE_SKEW,
    /* zstd's fastest Huffman loop runs only with room for the longest codes to spare. */
    FRAMES_BYTES = CODEC_MAX_RAW_BYTES + CODEC_MAX_RAW_BYTES / 4
};

_Static_assert((size_t)PLANES_BYTES >= TIERED_SCRATCH_BYTES &&
                   FRAMES_BYTES >= CODEC_MAX_RAW_BYTES + TIERED_SLACK_BYTES,
               "tiers use the same buffers");

/* A plane with more bits of entropy in each byte costs more time to code than it saves in I/O. That
 * leaves out the 7-bit plane of Adam's second moments, where the sign is the one spare bit.
 * Where elements are single bytes there is no better plane to code, so a smaller gain will do. */
static const float PLANE_NOISE_BITS = 6.8F;
static const float BYTE_NOISE_BITS = 7.7F;
static const float FEW_RUNS = 0.04F;

/* How many more bits than Huffman's a byte may take, for tiers' speed. */
static const float TIERS_SPARE_BITS = 0.4F;

enum method {
    METHOD_HUFFMAN, /* entropy coding alone */
    METHOD_RUNS,    /* with a sparse search that finds long runs */
    METHOD_GENERAL, /* zstd as it comes */
    METHOD_COUNT,
    METHOD_NONE
};

/* Contexts and buffers are made on first use: a loader never needs the encoder's. */
struct coder {
    ZSTD_CCtx *encoders[METHOD_COUNT];
    ZSTD_DCtx *decoder;
    struct pages planes, frames;
    size_t frames_used;
    uint8_t header[HEADER_FIXED + PLANES_MAX * PLANE_SIZE_BYTES];
};

int coder_new(struct coder **out)
{
    *out = mem_alloc(1, sizeof **out);
    return *out ? CKPT_OK : CKPT_ENOMEM;
}

void coder_free(struct coder *coder)
{
    if (!coder)
        return;
    for (size_t i = 0; i < METHOD_COUNT; i++)
        ZSTD_freeCCtx(coder->encoders[i]);
    ZSTD_freeDCtx(coder->decoder);
    pages_free(&coder->planes);
    pages_free(&coder->frames);
    mem_free(coder);
}

static uint8_t *plane_room(struct coder *coder, unsigned plane, size_t count)
{
    return coder->planes.data + plane * (round_up(count, 64) + PLANE_SKEW);
}

/* ---- Encoding ---- */

static ZSTD_CCtx *new_encoder(enum method method)
{
    ZSTD_CCtx *encoder = ZSTD_createCCtx();
    if (!encoder)
        return NULL;
    /* A negative level is the stride of the match search, so the lowest hardly searches at all.
     * Those levels skip Huffman coding unless ZSTD_c_literalCompressionMode, which has no stable
     * name, turns it back on. Should a zstd refuse that, level 1 gives similar frames, slower. */
    int level = 1;
    if (method != METHOD_GENERAL &&
        !ZSTD_isError(ZSTD_CCtx_setParameter(encoder, ZSTD_c_experimentalParam5, 1))) {
        level = method == METHOD_HUFFMAN ? ZSTD_minCLevel() : -16;
        ZSTD_CCtx_setParameter(encoder, ZSTD_c_minMatch, 7);
        ZSTD_CCtx_setParameter(encoder, ZSTD_c_hashLog, 8);
    }
    ZSTD_CCtx_setParameter(encoder, ZSTD_c_compressionLevel, level);
    return encoder;
}

/* Replaces `part` by a zstd frame of it, if that saves enough to be worth decoding. */
static int compress(struct coder *coder, ckpt_bytes *part, enum method method)
{
    TRY(pages_reserve(&coder->frames, FRAMES_BYTES));
    if (!coder->encoders[method])
        coder->encoders[method] = new_encoder(method);
    if (!coder->encoders[method])
        return fail(CKPT_ENOMEM, "out of memory for a zstd encoder");
    uint8_t *frame = coder->frames.data + coder->frames_used;
    size_t size = ZSTD_compress2(coder->encoders[method], frame, FRAMES_BYTES - coder->frames_used,
                                 part->data, part->size);
    if (ZSTD_isError(size)) /* there is room for any frame, so only an allocation can fail */
        return fail(CKPT_ENOMEM, "cannot compress a chunk: %s", ZSTD_getErrorName(size));
    if (size < part->size - part->size / 32) {
        *part = (ckpt_bytes){frame, size};
        coder->frames_used += size;
    }
    return CKPT_OK;
}

static int encode_plane(struct coder *coder, ckpt_bytes *plane, enum method method)
{
    if (bytes_are_constant(plane->data, plane->size))
        plane->size = 1;
    else if (method != METHOD_NONE && plane->size >= SMALLEST_CODED)
        return compress(coder, plane, method);
    return CKPT_OK;
}

static void add_part(struct encoded *out, ckpt_bytes part)
{
    out->parts[out->part_count++] = part;
    out->size += part.size;
}

static int encode_planes(struct coder *coder, struct encoded *out, struct planes_layout layout,
                         const enum method *methods, const uint8_t *raw, size_t raw_size)
{
    size_t count = raw_size / layout.width, tail = raw_size % layout.width;
    uint8_t *planes[PLANES_MAX] = {0};
    if (layout.width > 1) {
        TRY(pages_reserve(&coder->planes, PLANES_BYTES));
        for (unsigned p = 0; p < layout.width; p++)
            planes[p] = plane_room(coder, p, count);
        planes_split(planes, raw, count, layout);
    }
    coder->header[0] = (uint8_t)layout.width;
    coder->header[1] = layout.rotate;
    uint8_t *sizes = coder->header + HEADER_FIXED;
    *out = (struct encoded){.codec = CODEC_PLANES};
    add_part(out, (ckpt_bytes){coder->header, HEADER_FIXED + layout.width * PLANE_SIZE_BYTES});
    for (unsigned p = 0; p < layout.width; p++) {
        ckpt_bytes plane = {layout.width > 1 ? planes[p] : raw, count};
        TRY(encode_plane(coder, &plane, methods[p]));
        add_part(out, plane);
        for (unsigned i = 0; i < PLANE_SIZE_BYTES; i++)
            *sizes++ = (uint8_t)(plane.size >> 8 * i);
    }
    if (tail)
        add_part(out, (ckpt_bytes){raw + raw_size - tail, tail});
    return CKPT_OK;
}

/* Gives zstd's method for a plane, and its form among tiers. Returns whether that form suits it. */
static bool choose_plane(enum method *method, struct plane_form *form, const struct sample *sample,
                         float noise_bits)
{
    if (sample->runs > FEW_RUNS) {
        *method = METHOD_RUNS;
        for (unsigned value = 0; value < 256; value++)
            if (sample->counts[value] == sample->total)
                *form = (struct plane_form){.is_constant = true, .value = (uint8_t)value};
        return form->is_constant;
    }
    float entropy = sample_entropy(sample, noise_bits);
    *method = entropy < noise_bits ? METHOD_HUFFMAN : METHOD_NONE;
    return *method == METHOD_NONE ||
           tiers_choose(form, sample) <= fmaxf(entropy, 1) + TIERS_SPARE_BITS;
}

/* Leaves `out` as it is if every plane is noise. */
static int encode_tensor(struct coder *coder, struct encoded *out, struct planes_layout layout,
                         const uint8_t *raw, size_t raw_size, const struct coder_room *room)
{
    struct sample samples[PLANES_MAX];
    sample_planes(samples, raw, raw_size / layout.width, layout);
    struct tiered_form form = {.layout = layout};
    enum method methods[PLANES_MAX] = {0};
    bool suits_tiers = true, is_noise = true;
    for (unsigned p = 0; p < layout.width; p++) {
        suits_tiers &= choose_plane(&methods[p], &form.planes[p], &samples[p],
                                    layout.width > 1 ? PLANE_NOISE_BITS : BYTE_NOISE_BITS);
        is_noise &= methods[p] == METHOD_NONE;
    }
    if (is_noise)
        return CKPT_OK;
    if (suits_tiers) {
        TRY(pages_reserve(&coder->planes, PLANES_BYTES));
        uint8_t *stored = NULL;
        TRY(room ? room->claim(room->arg, &stored, raw_size + TIERED_SLACK_BYTES) : CKPT_OK);
        TRY(stored ? CKPT_OK : pages_reserve(&coder->frames, FRAMES_BYTES));
        stored = stored ? stored : coder->frames.data;
        bool is_finite;
        size_t size = tiered_encode(stored, &is_finite, &form, (ckpt_bytes){raw, raw_size},
                                    coder->planes.data);
        if (size > 0) {
            *out = (struct encoded){.codec = CODEC_TIERS, .is_finite = is_finite};
            add_part(out, (ckpt_bytes){stored, size});
            return CKPT_OK;
        }
    }
    return encode_planes(coder, out, layout, methods, raw, raw_size);
}

static int encode_blob(struct coder *coder, struct encoded *out, const uint8_t *raw,
                       size_t raw_size)
{
    ckpt_bytes whole = {raw, raw_size};
    struct sample sample;
    sample_planes(&sample, raw, raw_size, (struct planes_layout){.width = 1});
    if (sample_entropy(&sample, BYTE_NOISE_BITS) < BYTE_NOISE_BITS)
        TRY(compress(coder, &whole, METHOD_GENERAL));
    *out = (struct encoded){.codec = CODEC_ZSTD};
    add_part(out, whole);
    return CKPT_OK;
}

/* A width of 0 means bytes whose structure is unknown. The exponents of f16 and f64 do not fill a
 * byte however they are turned, and code best with the sign beside them. */
static struct planes_layout layout_of(ckpt_dtype dtype)
{
    switch (dtype) {
    case CKPT_I8:
    case CKPT_F8_E4M3:
    case CKPT_F8_E5M2:
    case CKPT_F8_E8M0:
    case CKPT_F8_E4M3FNUZ:
    case CKPT_F8_E5M2FNUZ:
        return (struct planes_layout){.width = 1};
    case CKPT_BF16:
        return (struct planes_layout){.width = 2, .rotate = true};
    case CKPT_F16:
    case CKPT_U16:
    case CKPT_I16:
        return (struct planes_layout){.width = 2};
    case CKPT_F32:
    case CKPT_C64:
        return (struct planes_layout){.width = 4, .rotate = true};
    case CKPT_U32:
    case CKPT_I32:
        return (struct planes_layout){.width = 4};
    case CKPT_F64:
    case CKPT_C128:
    case CKPT_U64:
    case CKPT_I64:
        return (struct planes_layout){.width = 8};
    default:
        return (struct planes_layout){0};
    }
}

int coder_encode(struct coder *coder, struct encoded *out, ckpt_dtype dtype, const void *raw,
                 size_t raw_size, const struct coder_room *room)
{
    if (raw_size > CODEC_MAX_RAW_BYTES)
        return fail(CKPT_ELIMIT, "a chunk of %zu bytes is too large to encode", raw_size);
    struct encoded plain = {.codec = CODEC_RAW};
    add_part(&plain, (ckpt_bytes){raw, raw_size});
    *out = plain;
    if (raw_size < SMALLEST_CODED)
        return CKPT_OK;
    struct planes_layout layout = layout_of(dtype);
    coder->frames_used = 0;
    TRY(layout.width ? encode_tensor(coder, out, layout, raw, raw_size, room)
                     : encode_blob(coder, out, raw, raw_size));
    if (out->size >= raw_size)
        *out = plain;
    return CKPT_OK;
}

/* ---- Decoding ---- */

static int decompress(struct coder *coder, uint8_t *raw, size_t raw_size, ckpt_bytes frame)
{
    /* zstd would also take several frames, or hand old formats to less tested decoders. */
    struct cursor magic = cursor_over(frame.data, frame.size);
    if (cursor_u32(&magic) != ZSTD_MAGICNUMBER ||
        ZSTD_findFrameCompressedSize(frame.data, frame.size) != frame.size)
        return fail(CKPT_ECORRUPT, "a chunk's compressed bytes are not one zstd frame");
    if (!coder->decoder)
        coder->decoder = ZSTD_createDCtx();
    if (!coder->decoder)
        return fail(CKPT_ENOMEM, "out of memory for a zstd decoder");
    size_t size = ZSTD_decompressDCtx(coder->decoder, raw, raw_size, frame.data, frame.size);
    if (ZSTD_isError(size))
        return fail(CKPT_ECORRUPT, "cannot decompress a chunk: %s", ZSTD_getErrorName(size));
    if (size != raw_size)
        return fail(CKPT_ECORRUPT, "a chunk's zstd frame holds %zu bytes, not %zu", size, raw_size);
    return CKPT_OK;
}

static int decode_plane(struct coder *coder, uint8_t *plane, size_t count, ckpt_bytes stored)
{
    if (stored.size != 1)
        return decompress(coder, plane, count, stored);
    memset(plane, *(const uint8_t *)stored.data, count);
    return CKPT_OK;
}

struct stored_planes {
    struct planes_layout layout;
    size_t count; /* of elements */
    ckpt_bytes planes[PLANES_MAX], tail;
};

static bool parse_planes(struct stored_planes *planes, size_t raw_size, struct cursor in)
{
    uint8_t fixed[HEADER_FIXED] = {0};
    cursor_get(&in, fixed, sizeof fixed);
    unsigned width = fixed[0];
    if (!planes_layout_read(&planes->layout, width, fixed[1]))
        return false;
    planes->count = raw_size / width;
    for (unsigned p = 0; p < width; p++) {
        planes->planes[p].size = cursor_u32(&in);
        cursor_require(&in, planes->planes[p].size > 0 && planes->planes[p].size <= planes->count);
    }
    for (unsigned p = 0; p < width; p++)
        planes->planes[p].data = cursor_skip(&in, planes->planes[p].size);
    planes->tail = (ckpt_bytes){in.at, in.left};
    return cursor_require(&in, in.left == raw_size % width);
}

static int decode_planes(struct coder *coder, uint8_t *raw, size_t raw_size, ckpt_bytes stored)
{
    struct stored_planes stored_planes = {0};
    if (!parse_planes(&stored_planes, raw_size, cursor_over(stored.data, stored.size)))
        return fail(CKPT_ECORRUPT, "a chunk's table of byte planes is malformed");
    if (stored_planes.layout.width == 1 && stored_planes.planes[0].size < stored_planes.count)
        return decode_plane(coder, raw, stored_planes.count, stored_planes.planes[0]);
    TRY(pages_reserve(&coder->planes, PLANES_BYTES));
    const uint8_t *planes[PLANES_MAX] = {0};
    for (unsigned p = 0; p < stored_planes.layout.width; p++) {
        planes[p] = stored_planes.planes[p].data;
        if (stored_planes.planes[p].size < stored_planes.count) {
            uint8_t *room = plane_room(coder, p, stored_planes.count);
            TRY(decode_plane(coder, room, stored_planes.count, stored_planes.planes[p]));
            planes[p] = room;
        }
    }
    planes_merge(raw, planes, stored_planes.count, stored_planes.layout);
    memcpy(raw + raw_size - stored_planes.tail.size, stored_planes.tail.data,
           stored_planes.tail.size);
    return CKPT_OK;
}

static int decode_tiers(struct coder *coder, uint8_t *raw, size_t raw_size, ckpt_bytes stored)
{
    TRY(pages_reserve(&coder->planes, PLANES_BYTES));
    return tiered_decode(raw, raw_size, stored, coder->planes.data)
               ? CKPT_OK
               : fail(CKPT_ECORRUPT, "a chunk's tiers are malformed");
}

int coder_decode(struct coder *coder, void *raw, size_t raw_size, unsigned codec,
                 const void *stored, size_t stored_size)
{
    if (codec >= CODEC_COUNT)
        return fail(CKPT_EVERSION, "a chunk uses codec %u, which needs a newer release", codec);
    if (raw_size > CODEC_MAX_RAW_BYTES || stored_size > raw_size ||
        (codec == CODEC_RAW && stored_size != raw_size))
        return fail(CKPT_ECORRUPT, "a chunk of %zu bytes cannot be stored in %zu", raw_size,
                    stored_size);
    if (codec == CODEC_TIERS)
        return decode_tiers(coder, raw, raw_size, (ckpt_bytes){stored, stored_size});
    if (codec == CODEC_PLANES)
        return decode_planes(coder, raw, raw_size, (ckpt_bytes){stored, stored_size});
    if (codec == CODEC_ZSTD)
        return decompress(coder, raw, raw_size, (ckpt_bytes){stored, stored_size});
    memcpy(raw, stored, raw_size);
    return CKPT_OK;
}
