/* libFuzzer's way in. `--target=NAME` chooses a target, and `--seeds=FOLDER` writes its seeds. */
#include "base/text.h"
#include "tests/fuzz/harness/fuzz.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerInitialize(int *count, char ***words);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned dice);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room) __attribute__((weak));

static const struct fuzz_target *target;

static const char *find_option(char *const *words, const char *start)
{
    for (; *words; words++)
        if (text_starts_with(*words, start))
            return *words + strlen(start);
    return "";
}

static void write_seeds(const char *folder)
{
    struct buffer_list seeds = {0};
    target->seed(&seeds);
    for (size_t i = 0; i < seeds.count; i++) {
        char *path = mem_format("%s/seed-%zu", folder, i);
        FILE *file = path ? fopen(path, "we") : NULL;
        require(file);
        fwrite(seeds.items[i].data, 1, seeds.items[i].size, file);
        require(fclose(file) == 0);
        mem_free(path);
    }
    buffers_free(&seeds);
}

int LLVMFuzzerInitialize(int *count, char ***words)
{
    (void)count;
    target = fuzz_start(find_option(*words, "--target="));
    require(target);
    const char *folder = find_option(*words, "--seeds=");
    if (*folder)
        write_seeds(folder);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    target->run((ckpt_bytes){data, size});
    return 0;
}

/* Changing bytes seldom makes a number that is near a limit, in LEB128 or in decimal. So one
 * mutation in eight puts one in the place of a number. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned dice)
{
    static const unsigned powers[] = {20, 31, 32, 52, 62, 63};
    if (size == 0 || rand_r(&dice) % 8 != 0)
        return LLVMFuzzerMutate(data, size, room);
    uint64_t value = (uint64_t)1 << powers[(size_t)rand_r(&dice) % COUNT_OF(powers)];
    value -= (uint64_t)rand_r(&dice) % 2;
    size_t at = (size_t)rand_r(&dice) % size, end = at + 1;
    bool decimal = isdigit(data[at]);
    while (end < size && (decimal ? isdigit(data[end]) : data[end - 1] >= 0x80))
        end++;

    struct buffer changed = {0};
    buffer_put(&changed, data, at);
    if (decimal)
        buffer_printf(&changed, "%" PRIu64, value);
    else
        buffer_put_varint(&changed, value);
    buffer_put(&changed, data + end, size - end);
    size = min_u64(changed.size, room);
    memcpy(data, changed.data, size);
    buffer_free(&changed);
    return size;
}
