/* A chunk is split and coded a block at a time, so that only its raw and stored bytes leave the
 * cache, and each passes through it once. Plain planes go straight to their places. */
#include "engine/chunk/tiered.h"

#include "base/buffer.h"
#include "engine/chunk/sample.h"

#include <string.h>

enum {
    DEPTH_CONSTANT = 255
};

static bool is_plain(const struct plane_form *plane)
{
    return !plane->is_constant && plane->depth == 0;
}

static size_t groups_of(size_t count)
{
    return (count + TIER_GROUP - 1) / TIER_GROUP;
}

static size_t codes_size(const struct tier *tier, size_t count)
{
    return groups_of(count) * tier->bits * TIER_WORD_BYTES;
}

static uint8_t *plane_room(uint8_t *scratch, unsigned plane)
{
    return scratch + (size_t)(2 + plane) * TIERED_ROOM_BYTES;
}

/* Tiers take turns with two of these. */
static uint8_t *escapes_room(uint8_t *scratch, unsigned tier)
{
    return scratch + (size_t)(tier % 2) * TIERED_ROOM_BYTES;
}

/* ---- Encoding ---- */

static uint8_t *put_form(uint8_t *out, const struct tiered_form *form)
{
    *out++ = (uint8_t)form->layout.width;
    *out++ = form->layout.rotate;
    for (unsigned p = 0; p < form->layout.width; p++) {
        const struct plane_form *plane = &form->planes[p];
        *out++ = plane->is_constant ? DEPTH_CONSTANT : (uint8_t)plane->depth;
        if (plane->is_constant)
            *out++ = plane->value;
        for (const struct tier *tier = plane->tiers; tier < plane->tiers + plane->depth; tier++) {
            *out++ = (uint8_t)tier->bits;
            out = mempcpy(out, tier->values + 1, (1U << tier->bits) - 1);
        }
    }
    return out;
}

/* Whether the form itself can give a byte of all ones. Any other such byte escapes every tier. */
static bool codes_all_ones(const struct plane_form *plane)
{
    bool does = is_plain(plane) || (plane->is_constant && plane->value == UINT8_MAX);
    for (const struct tier *tier = plane->tiers; tier < plane->tiers + plane->depth; tier++)
        does |= memchr(tier->values + 1, UINT8_MAX, (1U << tier->bits) - 1) != NULL;
    return does;
}

static uint8_t *put_block(uint8_t *out, bool *is_finite, const struct plane_form *plane,
                          uint8_t *bytes, size_t count, uint8_t *scratch)
{
    const struct tier_kernel *kernel = tier_kernel_fastest();
    for (unsigned t = 0; t < plane->depth; t++) {
        const struct tier *tier = &plane->tiers[t];
        uint8_t *escaped = escapes_room(scratch, t), *codes = out + sizeof(uint16_t);
        memset(bytes + count, tier->values[1], TIER_GROUP);
        uint16_t escapes = (uint16_t)kernel->encode(codes, escaped, bytes, groups_of(count), tier);
        memcpy(out, &escapes, sizeof escapes);
        out = codes + codes_size(tier, count);
        bytes = escaped;
        count = escapes;
    }
    if (is_finite && memchr(bytes, UINT8_MAX, count))
        *is_finite = false;
    return mempcpy(out, bytes, count);
}

size_t tiered_encode(uint8_t *stored, bool *is_finite, const struct tiered_form *form,
                     ckpt_bytes raw, uint8_t *scratch)
{
    size_t width = form->layout.width, count = raw.size / width;
    const uint8_t *elements = raw.data;
    uint8_t *out = put_form(stored, form), *planes[PLANES_MAX] = {0};
    for (unsigned p = 0; p < width; p++) {
        planes[p] = is_plain(&form->planes[p]) ? out : plane_room(scratch, p);
        out += is_plain(&form->planes[p]) ? count : 0;
    }
    *is_finite = form->layout.rotate && !codes_all_ones(&form->planes[width - 1]);
    out = mempcpy(out, elements + count * width, raw.size % width);
    for (size_t first = 0; first < count; first += TIERED_BLOCK) {
        size_t size = min_u64(count - first, TIERED_BLOCK);
        planes_split(planes, elements + first * width, size, form->layout);
        for (unsigned p = 0; p < width; p++) {
            const struct plane_form *plane = &form->planes[p];
            if (is_plain(plane))
                planes[p] += size;
            else if (!plane->is_constant)
                out = put_block(out, p == width - 1 ? is_finite : NULL, plane, planes[p], size,
                                scratch);
            else if (planes[p][0] != plane->value || !bytes_are_constant(planes[p], size))
                return 0;
            if (out >= stored + raw.size)
                return 0;
        }
    }
    return (size_t)(out - stored);
}

/* ---- Decoding ---- */

static uint8_t get_byte(struct cursor *in)
{
    uint8_t byte = 0;
    cursor_get(in, &byte, 1);
    return byte;
}

static bool get_plane_form(struct plane_form *plane, struct cursor *in)
{
    unsigned depth = get_byte(in);
    if (depth == DEPTH_CONSTANT) {
        *plane = (struct plane_form){.is_constant = true, .value = get_byte(in)};
        return true;
    }
    if (depth > TIERS_MOST)
        return false;
    plane->depth = depth;
    for (struct tier *tier = plane->tiers; tier < plane->tiers + depth; tier++) {
        tier->bits = get_byte(in);
        if (tier->bits < 1 || tier->bits > TIER_MOST_BITS)
            return false;
        cursor_get(in, tier->values + 1, (1U << tier->bits) - 1);
    }
    return true;
}

/* A kernel takes as many escapes as the codes ask for, which damage may make more than there are.
 * So it takes them from a room that is large enough for any codes, and its count is checked after.
 */
static bool get_block(uint8_t *bytes, size_t count, const struct plane_form *plane,
                      struct cursor *in, uint8_t *scratch)
{
    const uint8_t *codes[TIERS_MOST] = {0};
    size_t counts[TIERS_MOST + 1] = {count};
    for (unsigned t = 0; t < plane->depth; t++) {
        uint16_t escapes = 0;
        cursor_get(in, &escapes, sizeof escapes);
        counts[t + 1] = escapes;
        codes[t] = cursor_skip(in, codes_size(&plane->tiers[t], counts[t]));
        if (!cursor_require(in, escapes <= counts[t]))
            return false;
    }
    cursor_get(in, escapes_room(scratch, plane->depth - 1), counts[plane->depth]);
    const struct tier_kernel *kernel = tier_kernel_fastest();
    for (unsigned t = plane->depth; t-- > 0 && in->status == CKPT_OK;) {
        size_t taken =
            kernel->decode(t > 0 ? escapes_room(scratch, t - 1) : bytes, codes[t],
                           escapes_room(scratch, t), groups_of(counts[t]), &plane->tiers[t]);
        cursor_require(in, taken == counts[t + 1]);
    }
    return in->status == CKPT_OK;
}

bool tiered_decode(uint8_t *raw, size_t raw_size, ckpt_bytes stored, uint8_t *scratch)
{
    struct cursor in = cursor_over(stored.data, stored.size);
    struct tiered_form form = {0};
    unsigned width = get_byte(&in);
    if (!planes_layout_read(&form.layout, width, get_byte(&in)))
        return false;
    for (unsigned p = 0; p < width; p++)
        if (!get_plane_form(&form.planes[p], &in))
            return false;
    size_t count = raw_size / width;
    const uint8_t *planes[PLANES_MAX] = {0};
    for (unsigned p = 0; p < width; p++) {
        planes[p] = is_plain(&form.planes[p]) ? cursor_skip(&in, count) : plane_room(scratch, p);
        if (form.planes[p].is_constant)
            memset(plane_room(scratch, p), form.planes[p].value, min_u64(count, TIERED_BLOCK));
    }
    cursor_get(&in, raw + count * width, raw_size % width);
    for (size_t first = 0; first < count && in.status == CKPT_OK; first += TIERED_BLOCK) {
        size_t size = min_u64(count - first, TIERED_BLOCK);
        for (unsigned p = 0; p < width; p++)
            if (form.planes[p].depth > 0 &&
                !get_block(plane_room(scratch, p), size, &form.planes[p], &in, scratch))
                return false;
        planes_merge(raw + first * width, planes, size, form.layout);
        for (unsigned p = 0; p < width; p++)
            planes[p] += is_plain(&form.planes[p]) ? size : 0;
    }
    return cursor_require(&in, in.left == 0);
}
