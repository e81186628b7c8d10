#include "tests/simulation/share.h"

#include "engine/pipeline/reuse.h"

#include <string.h>

static const int64_t reusable = SMALLEST_REUSED_BYTES / sizeof(uint32_t);

static struct {
    int64_t weights, frozen, optimizer; /* in elements */
    unsigned lacks_optimizer;           /* one save in this many, or with 0 none */
    uint32_t hint;                      /* CKPT_PIECE_FROZEN, which gives a chunk a SHA-256, or 0 */
    bool has_deltas;
} shape;

void share_choose_sizes(void)
{
    static const unsigned odds[] = {0, 1, 1, 3};
    shape.weights = one_in(6) ? 3 * reusable : 96;
    shape.frozen = reusable + (one_in(48) ? CHUNK_BYTES / sizeof(uint32_t) : 0);
    shape.optimizer = reusable;
    shape.lacks_optimizer = odds[random_below(COUNT_OF(odds))];
    shape.hint = one_in(2) ? CKPT_PIECE_FROZEN : 0;
    shape.has_deltas = one_in(3);
    shape.weights = shape.has_deltas && one_in(2) ? 3 * reusable : shape.weights;
}

bool share_has_deltas(void)
{
    return shape.has_deltas;
}

struct variants any_variants(void)
{
    struct variants chosen = {.weights = (unsigned)random_below(3)};
    chosen.frozen = one_in(8);
    chosen.cursor = (unsigned)random_below(4);
    chosen.optimizer = one_in(shape.lacks_optimizer) ? 0 : 1 + one_in(4);
    return chosen;
}

unsigned share_parts_of(struct variants bytes)
{
    return WEIGHTS | FROZEN | CURSOR | (bytes.optimizer ? OPTIMIZER : 0);
}

unsigned share_common_parts(void)
{
    return WEIGHTS | FROZEN | (shape.lacks_optimizer ? 0 : OPTIMIZER);
}

static ckpt_piece piece_of(unsigned which, uint32_t rank, uint32_t world_size)
{
    if (which == CURSOR)
        return (ckpt_piece){.flags = CKPT_PIECE_PER_RANK,
                            .name = "cursor",
                            .kind = CKPT_BLOB,
                            .rank = rank,
                            .size = 16};
    ckpt_piece made = {.flags = shape.hint, .dtype = CKPT_F32, .ndim = 1};
    made.name = which == WEIGHTS ? "weights" : which == FROZEN ? "frozen" : "optimizer";
    made.shape = which == WEIGHTS  ? &shape.weights
                 : which == FROZEN ? &shape.frozen
                                   : &shape.optimizer;
    if (which == WEIGHTS) {
        made.flags = CKPT_PIECE_FLAT;
        made.first = shape.weights / 4 * rank / world_size * 4;
        made.count = shape.weights / 4 * (rank + 1) / world_size * 4 - made.first;
    }
    made.size = (uint64_t)(made.count ? made.count : *made.shape) * sizeof(uint32_t);
    return made;
}

void share_init(struct share *own, unsigned parts, uint32_t rank, uint32_t world_size)
{
    *own = (struct share){.rank = rank};
    for (unsigned which = WEIGHTS; which <= CURSOR; which <<= 1) {
        if (!(parts & which))
            continue;
        own->parts[own->count] = which;
        ckpt_piece *piece = &own->pieces[own->count++];
        *piece = piece_of(which, rank, world_size);
        piece->struct_size = sizeof *piece;
        piece->data = mem_alloc(piece->size, 1);
        require(piece->data, "out of memory");
    }
}

void share_free(struct share *own)
{
    for (size_t i = 0; i < own->count; i++) {
        explicit_bzero(own->pieces[i].data, own->pieces[i].size);
        mem_free(own->pieces[i].data);
    }
}

/* Elements count up from a start. The last has a mark, so that the frozen tensor's variants differ
 * only in its last chunk. */
static void fill(uint32_t *words, const struct share *own, size_t index, struct variants bytes)
{
    const ckpt_piece *piece = &own->pieces[index];
    unsigned which = own->parts[index];
    unsigned variant = which == WEIGHTS     ? bytes.weights
                       : which == OPTIMIZER ? bytes.optimizer
                       : which == CURSOR    ? bytes.cursor + 4 * own->rank
                                            : 0;
    unsigned era = which == CURSOR || *piece->shape < reusable ? 0 : bytes.era;
    bool drifts = shape.has_deltas && which != CURSOR;
    uint32_t start =
        which << 28 | era << 24 | (drifts ? 0 : variant << 20) | (uint32_t)piece->first;
    size_t count = piece->size / sizeof *words;
    for (size_t i = 0; i < count; i += 4)
        for (size_t j = 0; j < 4; j++)
            words[i + j] = start + (uint32_t)(i + j);
    for (size_t i = (size_t)(-piece->first & 1023); drifts && i < count; i += 1024)
        words[i] += variant;
    words[count - 1] += which == FROZEN ? bytes.frozen << 20 : 0;
}

void share_fill(struct share *own, struct variants bytes)
{
    for (size_t i = 0; i < own->count; i++)
        fill(own->pieces[i].data, own, i, bytes);
}

void share_check(const struct share *loaded, struct variants bytes)
{
    for (size_t i = 0; i < loaded->count; i++) {
        const ckpt_piece *piece = &loaded->pieces[i];
        uint32_t *saved = mem_alloc(piece->size, 1);
        require(saved, "out of memory");
        fill(saved, loaded, i, bytes);
        require(memcmp(saved, piece->data, piece->size) == 0, "a load gave the wrong bytes");
        mem_free(saved);
    }
}
