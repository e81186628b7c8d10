#include "tests/engine/sweeps/checker.h"

#include "base/map.h"
#include "base/text.h"
#include "engine/store/store.h"
#include "tests/engine/clock.h"
#include "tests/support/upkeep.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <xxhash.h>

enum {
    HOUR_MS = 60 * 60 * 1000,
    DAY_AND_HOUR_MS = 25 * HOUR_MS
};

struct steps {
    char digits[SAMPLE_LAST_STEP + 2];
};

static int read_steps(struct steps *steps, const ckpt_list *list, char may_be_damaged)
{
    if (ckpt_list_count(list) > SAMPLE_LAST_STEP)
        return fail(SAMPLE_WRONG, "more is listed than was saved");
    for (size_t i = 0; i < ckpt_list_count(list); i++) {
        const ckpt_info *info = ckpt_list_get(list, i);
        TRY(sample_check_info(info));
        steps->digits[i] = (char)('0' + info->step);
        if (info->state != CKPT_STATE_LIVE && steps->digits[i] != may_be_damaged)
            return fail(SAMPLE_WRONG, "step %c is marked as damaged", steps->digits[i]);
    }
    return CKPT_OK;
}

static int list_steps(struct steps *steps, ckpt_store *store, char may_be_damaged)
{
    *steps = (struct steps){0};
    ckpt_list *list;
    TRY(ckpt_store_list(&list, store, NULL, 0));
    int rc = read_steps(steps, list, may_be_damaged);
    ckpt_list_free(list);
    return rc;
}

static int require_steps(ckpt_store *store, const char *wanted)
{
    struct steps steps;
    TRY(list_steps(&steps, store, 0));
    if (strcmp(steps.digits, wanted) != 0)
        return fail(SAMPLE_WRONG, "the steps are \"%s\", not \"%s\"", steps.digits, wanted);
    return CKPT_OK;
}

static int load_each(ckpt_store *store, const char *digits, char may_be_damaged)
{
    for (; *digits; digits++) {
        char address[] = {'r', 'u', 'n', '@', *digits, '\0'};
        int rc = sample_load(store, address, *digits - '0');
        TRY(rc == CKPT_ECORRUPT && *digits == may_be_damaged ? CKPT_OK : rc);
    }
    return CKPT_OK;
}

static int read_promised(struct steps *steps, ckpt_store *reader, const struct scenario *play,
                         struct promise pending)
{
    char may_be_damaged = pending.finished ? '\0' : play->damaged_step, warning[ERROR_MESSAGE_SIZE];
    TRY(list_steps(steps, reader, may_be_damaged));
    if (!may_be_damaged && ckpt_store_next_warning(reader, warning, sizeof warning))
        return fail(SAMPLE_WRONG, "a reader is warned: %s", warning);
    for (unsigned stage = pending.least; stage <= pending.most; stage++)
        if (strcmp(steps->digits, play->stages[stage]) == 0)
            return load_each(reader, steps->digits, may_be_damaged);
    return fail(SAMPLE_WRONG, "the steps are \"%s\", but \"%s\" were acknowledged and \"%s\" tried",
                steps->digits, play->stages[pending.least], play->stages[pending.most]);
}

static int check_reading(struct steps *steps, const struct scenario *play,
                         const struct trial *place, struct promise pending)
{
    ckpt_store *reader;
    TRY(sample_open(&reader, place->folder, CKPT_STORE_READ_ONLY));
    int rc = read_promised(steps, reader, play, pending);
    ckpt_store_close(reader);
    return rc;
}

static int repeat(struct steps *steps, ckpt_store *store, const struct scenario *play)
{
    size_t last = 0;
    while (play->stages[last + 1])
        last++;
    *steps = (struct steps){0};
    snprintf(steps->digits, sizeof steps->digits, "%s", play->stages[last]);
    int rc = play->act(store);
    if (rc == CKPT_OK)
        rc = require_steps(store, steps->digits);
    return rc == CKPT_OK ? rc : fail_within(rc, "trying again");
}

/* The job drops the policy, so that whatever goes missing from here on is a fault. */
static int save_next(struct steps *steps, ckpt_store *store, const struct scenario *play,
                     struct promise pending)
{
    ckpt_run *run;
    TRY(ckpt_run_open(&run, store, "run",
                      &(ckpt_run_options){sizeof(ckpt_run_options), .flags = CKPT_RUN_SET_POLICY}));
    size_t count = strlen(steps->digits);
    int64_t step;
    clock_ahead_ms = HOUR_MS; /* or it would wait for the last writer */
    int rc = sample_resume(&step, run);
    clock_ahead_ms = 0;
    /* It recovers a save whose outcome nobody was told, if that had got as far as its root. */
    if (play->held_step)
        steps->digits[count++] = play->held_step;
    for (unsigned stage = pending.least + 1; rc == CKPT_OK && stage <= pending.most; stage++)
        if (strchr(play->stages[stage], '0' + (int)step) && !strchr(steps->digits, '0' + (int)step))
            steps->digits[count++] = (char)('0' + step);
    if (rc == CKPT_OK && step != (count ? steps->digits[count - 1] - '0' : 0))
        rc = fail(SAMPLE_WRONG, "it resumed from step %d of \"%s\"", (int)step, steps->digits);
    struct failure result = {0};
    failure_keep(&result, rc == CKPT_OK ? sample_save(run, SAMPLE_LAST_STEP) : rc);
    failure_keep(&result, ckpt_run_close(run));
    steps->digits[count] = '0' + SAMPLE_LAST_STEP;
    rc = failure_raise(&result);
    return rc == CKPT_OK ? rc : fail_within(rc, "the next job");
}

static int collect_next_day(ckpt_store *store)
{
    background_finish(store);
    clock_ahead_ms = DAY_AND_HOUR_MS; /* cleanup leaves young leftovers alone */
    int rc = collect(NULL, store, 0);
    clock_ahead_ms = 0;
    return rc == CKPT_OK ? rc : fail_within(rc, "gc");
}

static bool belongs(const char *key)
{
    return strcmp(key, KEY_MARKER) == 0 || text_starts_with(key, "catalog.db") ||
           key_record_number(key) || key_snapshot_number(key);
}

/* Looks everywhere but among the saves and their metadata. `key` is empty, or ends in a slash. */
static int find_stray(const char *top, const char *key)
{
    static const char *const passed[] = {"./", "../", KEY_SAVES, KEY_METADATA, ".ckpt-reserve/"};
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", top, key);
    DIR *folder = opendir(path);
    int rc = folder ? CKPT_OK : fail(CKPT_EIO, "cannot list %s", path);
    for (const struct dirent *entry; rc == CKPT_OK && (entry = readdir(folder));) {
        bool descends = entry->d_type == DT_DIR;
        snprintf(path, sizeof path, "%s%s%s", key, entry->d_name, descends ? "/" : "");
        if (!descends && !belongs(path))
            rc = fail(SAMPLE_WRONG, "%s is garbage", path);
        for (size_t i = 0; i < COUNT_OF(passed); i++)
            descends &= strcmp(path + strlen(key), passed[i]) != 0;
        if (descends)
            rc = find_stray(top, path);
    }
    if (folder)
        closedir(folder);
    return rc;
}

static int check_writing(struct steps *steps, ckpt_store *store, const struct scenario *play,
                         const struct trial *place, struct promise pending)
{
    if (play->repeats && !pending.finished)
        TRY(repeat(steps, store, play));
    TRY(save_next(steps, store, play, pending));
    TRY(collect_next_day(store));
    TRY(require_steps(store, steps->digits));
    TRY(load_each(store, steps->digits, 0));
    TRY(find_garbage(store, place->folder));
    return find_stray(place->folder, "");
}

static uint64_t shape_of(const char *path)
{
    uint64_t sum = 0;
    DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        const char *name = entry->d_name;
        char inner[PATH_MAX];
        snprintf(inner, sizeof inner, "%s/%s", path, name);
        struct stat info;
        uint64_t inside = 0;
        if (text_starts_with(name, ".ckpt-tmp-"))
            name += strlen(".ckpt-tmp-") + 16;
        else if (name[0] == '.' || text_starts_with(name, "catalog.db"))
            continue;
        else if (entry->d_type == DT_DIR)
            inside = shape_of(inner);
        else if (fstatat(dirfd(folder), name, &info, 0) == 0)
            inside = (uint64_t)info.st_size;
        name += strspn(name, "0123456789abcdef") >= 32 ? 32 : 0;
        sum += XXH3_64bits_withSeed(name, strlen(name), inside);
    }
    if (folder)
        closedir(folder);
    return sum;
}

static bool is_new(const struct scenario *play, const struct trial *place, struct promise pending,
                   bool survived)
{
    static struct map seen;
    uint64_t key[] = {shape_of(place->folder), (uintptr_t)play, pending.finished, survived};
    if (map_get(&seen, key, sizeof key))
        return false;
    expect_ok(map_mark(&seen, key, sizeof key));
    return true;
}

static int check_both(ckpt_store **store, const struct scenario *play, const struct trial *place,
                      struct promise pending)
{
    struct steps steps, remembered;
    TRY(check_reading(&steps, play, place, pending));
    if (*store) {
        TRY(list_steps(&remembered, *store, pending.finished ? '\0' : play->damaged_step));
        if (strcmp(steps.digits, remembered.digits) != 0)
            return fail(SAMPLE_WRONG, "the handle that met the fault lists \"%s\", not \"%s\"",
                        remembered.digits, steps.digits);
    }
    if (!sweep_is_thorough && !is_new(play, place, pending, *store != NULL))
        return CKPT_OK;
    if (!*store)
        TRY(sample_open(store, place->folder, 0));
    return check_writing(&steps, *store, play, place, pending);
}

int check_store(const struct scenario *play, const struct trial *place, struct promise pending,
                ckpt_store *survivor)
{
    struct failure result = {0};
    failure_keep(&result, check_both(&survivor, play, place, pending));
    ckpt_store_close(survivor);
    return failure_raise(&result);
}
