/* Keeps the targets working without libFuzzer: each gets its seeds, and seeded changes to them. */
#include "tests/fuzz/harness/fuzz.h"

#include <criterion/criterion.h>
#include <stdlib.h>

enum {
    MUTATIONS = 40
};

static size_t below(size_t limit, unsigned *dice)
{
    return (size_t)rand_r(dice) % limit;
}

static void mutate(struct buffer *input, unsigned *dice)
{
    size_t at = below(input->size, dice), size = 1 + below(min_u64(input->size - at, 24), dice);
    switch (below(4, dice)) {
    case 0:
        input->data[at] = (uint8_t)below(256, dice);
        break;
    case 1:
        input->data[at] += below(2, dice) ? 1 : -1;
        break;
    case 2:
        memmove(input->data + below(input->size - size + 1, dice), input->data + at, size);
        break;
    default:
        input->size -= size;
        memmove(input->data + at, input->data + at + size, input->size - at);
    }
}

static bool accepts(const struct fuzz_target *target, const struct buffer *input)
{
    void *copy = fuzz_copy((ckpt_bytes){input->data, input->size});
    bool accepted = target->run((ckpt_bytes){copy, input->size});
    mem_free(copy);
    return accepted;
}

static void replay(const char *name)
{
    const struct fuzz_target *target = fuzz_start(name);
    struct buffer_list seeds = {0};
    target->seed(&seeds);
    cr_assert(seeds.count > 0);
    for (size_t i = 0; i < seeds.count; i++)
        cr_assert(accepts(target, &seeds.items[i]), "seed %zu: %s", i, ckpt_error_message());

    unsigned dice = 1, accepted = 0;
    struct buffer input = {0};
    for (unsigned round = 0; round < MUTATIONS; round++) {
        const struct buffer *seed = &seeds.items[round % seeds.count];
        input.size = 0;
        buffer_put(&input, seed->data, seed->size);
        for (unsigned left = 1 + round % 3; left > 0 && input.size > 0; left--)
            mutate(&input, &dice);
        accepted += accepts(target, &input);
    }
    /* If none were accepted, a checksum would be keeping the fuzzer out. */
    cr_assert(accepted > 0 && accepted < MUTATIONS, "%u were accepted", accepted);
    buffer_free(&input);
    buffers_free(&seeds);
}

#define TARGET(name)   \
    Test(fuzz, name)   \
    {                  \
        replay(#name); \
    }
FUZZ_TARGETS
