/* Recognising a step's folder, and whether its save finished. No trainer marks a folder as whole,
 * so this looks for the traces that a killed one leaves. */
#include "engine/import/folder.h"

#include "base/text.h"
#include "engine/formats/trainer_state.h"
#include "engine/weights/pytorch_files.h"
#include "engine/weights/scan.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DRAFT "tmp-"

enum {
    MOST_DIGITS = 18
};

bool import_folder_is_draft(const char *name)
{
    return text_starts_with(name, DRAFT);
}

int64_t import_folder_step(const char *name)
{
    static const char *const stems[] = {"checkpoint", "global_step", "step", "iter"};
    name += import_folder_is_draft(name) ? strlen(DRAFT) : 0;
    for (size_t i = 0; i < COUNT_OF(stems); i++) {
        if (strncasecmp(name, stems[i], strlen(stems[i])) != 0)
            continue;
        const char *digits = name + strlen(stems[i]);
        digits += *digits == '-' || *digits == '_';
        size_t count = strspn(digits, "0123456789");
        if (count > 0 && count <= MOST_DIGITS && !digits[count])
            return strtoll(digits, NULL, 10);
    }
    return -1;
}

/* Whether the folder of `path` has a file that passes the test. */
static bool has_neighbour(const struct source_listing *listing, const char *path,
                          bool (*test)(const char *))
{
    int size = path_folder_size(path);
    VEC_EACH (file, &listing->files)
        if (path_folder_size(file->path) == size && !strncmp(file->path, path, (size_t)size) &&
            test(file->path))
            return true;
    return false;
}

static bool is_any_index(const char *path)
{
    return path_is_index(path) || pytorch_file_is_index(path);
}

static bool is_trainer_state(const char *path)
{
    return path_name_matches(path, TRAINER_STATE_FILE);
}

static bool is_any_weights(const char *path)
{
    return path_is_safetensors(path) || path_is_other_weights(path) ||
           pytorch_file_has_ending(path);
}

/* The file that is written after this one, if the folder lacks it. */
static const char *missing_after(const struct source_listing *listing, const char *path)
{
    if (pytorch_file_is_dcp_data(path) &&
        !has_neighbour(listing, path, pytorch_file_is_dcp_metadata))
        return ".metadata";
    if (path_name_matches(path, "*model*-[0-9]*-of-[0-9]*") && is_any_weights(path) &&
        !has_neighbour(listing, path, is_any_index))
        return "index";
    if (strcmp(path, "training_args.bin") == 0 && !has_neighbour(listing, path, is_trainer_state))
        return TRAINER_STATE_FILE;
    return NULL;
}

static bool is_config(const char *path)
{
    return path_name_matches(path, "*config.json") || path_name_matches(path, "README.md") ||
           path_name_matches(path, ".*");
}

static int check_files(const struct source_listing *listing, const cancel_flag *cancel)
{
    bool only_configs = true;
    VEC_EACH (file, &listing->files) {
        const char *missing = missing_after(listing, file->path);
        bool is_pickle = false;
        if (missing)
            return fail(CKPT_EINVAL, "it has %s, but no %s", file->path, missing);
        if (pytorch_file_has_ending(file->path))
            TRY(pytorch_file_sniff(&is_pickle, file, cancel));
        only_configs &= is_config(file->path);
    }
    return only_configs ? fail(CKPT_EINVAL, "it has no weights") : CKPT_OK;
}

/* People thin out older steps, so only the last must have the files of the step before. */
static int compare_with(struct file_source *folder, const struct file_source *before)
{
    const struct source_listing *earlier = source_list(before);
    const char *first_lacking = NULL;
    size_t shared = 0;
    VEC_EACH (file, &earlier->files) {
        const struct source_file *same;
        TRY(source_find(&same, folder, file->path));
        shared += same != NULL;
        if (!same && !first_lacking && (is_any_weights(file->path) || is_trainer_state(file->path)))
            first_lacking = file->path;
    }
    if (!first_lacking || shared < source_list(folder)->files.count)
        return CKPT_OK;
    return fail(CKPT_EINVAL, "it lacks %s, which %s has", first_lacking, earlier->name);
}

/* An import that is not raw reads the headers itself, but a raw one must not take half a file. */
static int check_safetensors(struct file_source *folder, const cancel_flag *cancel)
{
    if (!has_neighbour(source_list(folder), "", path_is_safetensors))
        return CKPT_OK;
    struct weights_scan scan = {.source = folder, .cancel = cancel};
    int rc = weights_scan_safetensors(&scan);
    weights_scan_free(&scan);
    return rc;
}

int import_folder_check(struct file_source *folder, const struct file_source *before,
                        const cancel_flag *cancel)
{
    TRY(check_safetensors(folder, cancel));
    TRY(check_files(source_list(folder), cancel));
    return before ? compare_with(folder, before) : CKPT_OK;
}
