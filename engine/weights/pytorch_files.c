/* The names that trainers give PyTorch's files, and how those files start and end. */
#include "engine/weights/pytorch_files.h"

#include <string.h>

enum {
    START_BYTES = 32,
    END_BYTES = 256,
    PICKLE_PROTOCOL = 0x80,
    PICKLE_STOP = '.'
};

#define ZIP_START "PK\3\4"
#define ZIP_END "PK\5\6"
#define LEGACY_MAGIC "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" /* before PyTorch 1.6 */

static bool matches_any(const char *path, const char *const *patterns)
{
    while (*patterns && !path_name_matches(path, *patterns))
        patterns++;
    return *patterns != NULL;
}

#define NAMED(path, ...) matches_any(path, (const char *const[]){__VA_ARGS__, NULL})

bool pytorch_file_has_ending(const char *path)
{
    return NAMED(path, "*.pt", "*.pth", "*.bin", "*.ckpt", "*.pt.tar", "*.pth.tar");
}

bool pytorch_file_is_index(const char *path)
{
    return NAMED(path, "*.bin.index.json", "*.bin.index.*.json");
}

bool pytorch_file_is_dcp_data(const char *path)
{
    return NAMED(path, "*.distcp");
}

/* Ranks that save without collectives write one each. */
bool pytorch_file_is_dcp_metadata(const char *path)
{
    return NAMED(path, ".metadata", "__[0-9]*.metadata");
}

bool pytorch_file_is_zero(const char *path)
{
    return NAMED(path, "*zero_pp_rank_*_mp_rank_00_optim_states.pt", "mp_rank_00_model_states.pt",
                 "zero_pp_rank_*_mp_rank_00_model_states.pt");
}

bool pytorch_file_is_first_zero(const char *path)
{
    return NAMED(path, "*zero_pp_rank_0_mp_rank_00_optim_states.pt");
}

bool pytorch_file_keeps_zero_unread(const char *path)
{
    return NAMED(path, "*_states.pt", "*.tensor.swp", "trainer_state.json") &&
           !pytorch_file_is_zero(path);
}

bool pytorch_file_is_trainer_state(const char *path)
{
    return NAMED(path, "training_args.bin", "optim*", "*scheduler*", "scaler.*", "rng_state*",
                 "*_states.pt");
}

static bool holds(const uint8_t *bytes, size_t size, const char *text)
{
    return memmem(bytes, size, text, strlen(text)) != NULL;
}

int pytorch_file_sniff(bool *is_pickle, const struct source_file *file, const cancel_flag *cancel)
{
    const char *root = source_list(file->owner)->root;
    uint8_t start[START_BYTES] = {0}, end[END_BYTES];
    if (file->size == 0)
        return fail(CKPT_EINVAL, "%s%s is empty", root, file->path);
    TRY(source_read_start(file, 0, start, min_u64(file->size, sizeof start)));
    bool is_zip = holds(start, strlen(ZIP_START), ZIP_START);
    *is_pickle = is_zip || (start[0] == PICKLE_PROTOCOL && start[1] >= 2 && start[1] <= 5);
    if (!*is_pickle || (!is_zip && holds(start, sizeof start, LEGACY_MAGIC)))
        return CKPT_OK;

    size_t size = min_u64(file->size, sizeof end);
    TRY(source_read(file, file->size - size, end, size, cancel));
    if (is_zip && !holds(end, size, ZIP_END))
        return fail(CKPT_EINVAL, "%s%s is truncated: its zip archive has no end", root, file->path);
    /* Raw numbers in a .bin file may start like a pickle by chance. */
    *is_pickle = is_zip || end[size - 1] == PICKLE_STOP;
    return CKPT_OK;
}
