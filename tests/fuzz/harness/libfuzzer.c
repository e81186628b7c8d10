/* libFuzzer's way in. `--target=NAME` chooses a target, and `--seeds=FOLDER` writes its seeds. */
#include "base/text.h"
#include "tests/fuzz/harness/fuzz.h"

#include <stdio.h>

int LLVMFuzzerInitialize(int *count, char ***words);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const fuzz_target *target;

static const char *find_option(char *const *words, const char *start)
{
    for (; *words; words++)
        if (text_starts_with(*words, start))
            return *words + strlen(start);
    return "";
}

static void write_seeds(const char *folder)
{
    buffer_list seeds = {0};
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
