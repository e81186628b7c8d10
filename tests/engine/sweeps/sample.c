#include "tests/engine/sweeps/sample.h"

#include "base/text.h"
#include "catalog/pagefile.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    TENSOR_BYTES = 64 << 10, /* the least that is reused */
    SEEDED_BYTES = 20,
    BLOB_BYTES = 20
};

bool sweep_is_thorough;
unsigned sweep_stride = 1;

static unsigned store_flags;
static ckpt_piece pieces[SAMPLE_LAST_STEP + 1][SAMPLE_PIECES];
static const char *metadata[SAMPLE_LAST_STEP + 1];

/* It is zero between its ends, so that it is stored in few bytes. */
static ckpt_piece sparse_tensor(const char *name, uint64_t seed)
{
    ckpt_piece made = fixture_tensor(name, TENSOR_BYTES, seed);
    memset((uint8_t *)made.data + SEEDED_BYTES, 0, TENSOR_BYTES - 2 * SEEDED_BYTES);
    return made;
}

void sample_init(void)
{
    sweep_is_thorough = getenv("CHUNKPOINT_THOROUGH") != NULL;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    sweep_stride = sweep_is_thorough ? 1 : 11;
#endif
    fixture_in_memory();
    setenv("XDG_CACHE_HOME", scratch_path("cache"), 1);
    /* Clearing a huge page for each buffer would cost more than all the rest. */
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);

    ckpt_piece frozen = sparse_tensor("frozen", 100);
    frozen.flags = CKPT_PIECE_FROZEN;
    ckpt_piece blob = fixture_tensor("notes", BLOB_BYTES, 101);
    blob.kind = CKPT_BLOB;
    for (int step = 0; step <= SAMPLE_LAST_STEP; step++) {

        pieces[step][1] = frozen;
        pieces[step][2] = blob;
        metadata[step] = scratch_format("[%d]", step);
    }
    sample_use_deltas(false);
}

void sample_use_deltas(bool uses)
{
    store_flags = uses ? CKPT_STORE_DELTAS : 0;
    for (uint64_t step = 0; step <= SAMPLE_LAST_STEP; step++) {
        pieces[step][0] = sparse_tensor("w", step);
        if (uses)
            fixture_fill((uint8_t *)pieces[step][0].data + KIB, KIB, 102);
    }
}

const ckpt_piece *sample_pieces(int64_t step)
{
    return pieces[step];
}

int sample_submit(ckpt_op **op, ckpt_run *run, int64_t step, const ckpt_comm *comm)
{
    ckpt_save_options options = {.struct_size = sizeof options,
                                 .metrics = &(ckpt_metric){"loss", (double)step},
                                 .metric_count = 1,
                                 .metadata = metadata[step]};
    ckpt_piece own[SAMPLE_PIECES];
    memcpy(own, pieces[step], sizeof own);
    if (comm)
        own[0] = ranks_shard(comm, own[0]);
    ckpt_save *save;
    TRY(ckpt_save_begin(&save, run, step, &options));
    ckpt_save_add(save, own, SAMPLE_PIECES); /* submitting repeats its failure */
    return ckpt_save_submit(op, save);
}

int sample_save(ckpt_run *run, int64_t step)
{
    ckpt_op *op;
    TRY(sample_submit(&op, run, step, NULL));
    return fixture_finish(op);
}

int sample_check_info(const ckpt_info *info)
{
    if (strcmp(info->run, "run") == 0 && info->step > 0 && info->step <= SAMPLE_LAST_STEP &&
        info->metric_count == 1 && strcmp(info->metrics->name, "loss") == 0 &&
        info->metrics->value == (double)info->step &&
        (!info->metadata || strcmp(info->metadata, metadata[info->step]) == 0))
        return CKPT_OK;
    return fail(SAMPLE_WRONG, "%s@%" PRId64 " is not described as it was saved", info->run,
                info->step);
}

struct landing {
    ckpt_piece pieces[SAMPLE_PIECES];
    uint8_t bytes[SAMPLE_PIECES][TENSOR_BYTES];
};

static void prepare_landing(struct landing *room)
{
    memset(room->bytes, 0xaa, sizeof room->bytes);
    for (size_t i = 0; i < SAMPLE_PIECES; i++) {
        room->pieces[i] = pieces[0][i];
        room->pieces[i].flags = 0;
        room->pieces[i].data = room->bytes[i];
    }
}

static int check_landing(const struct landing *room, size_t count, const ckpt_checkpoint *loaded,
                         int64_t step)
{
    TRY(sample_check_info(ckpt_checkpoint_info(loaded)));
    for (size_t i = 0; i < count; i++)
        if (memcmp(room->bytes[i], pieces[step][i].data, pieces[step][i].size) != 0)
            return fail(SAMPLE_WRONG, "\"%s\" loaded with other bytes than step %" PRId64 " has",
                        pieces[step][i].name, step);
    return CKPT_OK;
}

int sample_load(ckpt_store *store, const char *address, int64_t step)
{
    struct landing room;
    prepare_landing(&room);
    ckpt_checkpoint *checkpoint;
    TRY(ckpt_checkpoint_open(&checkpoint, store, address));
    struct failure result = {0};
    if (failure_keep(&result, ckpt_checkpoint_load(checkpoint, room.pieces, SAMPLE_PIECES)) ==
        CKPT_OK)
        failure_keep(&result, check_landing(&room, SAMPLE_PIECES, checkpoint, step));
    ckpt_checkpoint_close(checkpoint);
    return failure_raise(&result);
}

int sample_resume(int64_t *step, ckpt_run *run)
{
    struct landing room;
    prepare_landing(&room);
    ckpt_resume_options options = {.struct_size = sizeof options,
                                   .pieces = room.pieces,
                                   .piece_count = SAMPLE_PIECES - 1,
                                   .flags = CKPT_RESUME_ALLOW_UNUSED};
    ckpt_checkpoint *resumed;
    TRY(ckpt_run_resume(&resumed, run, &options));
    *step = resumed ? ckpt_checkpoint_info(resumed)->step : 0;
    int rc = resumed ? check_landing(&room, options.piece_count, resumed, *step) : CKPT_OK;
    ckpt_checkpoint_close(resumed);
    return rc;
}

int sample_open(ckpt_store **store, const char *address, unsigned flags)
{
    ckpt_store_options options = {
        .struct_size = sizeof options, .flags = flags | store_flags, .threads = 1};
    return ckpt_store_open(store, address, &options);
}

static void copy_file(const char *from, const char *to)
{
    int in = open(from, O_RDONLY | O_CLOEXEC), out = open(to, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    cr_assert(in >= 0 && out >= 0 && sendfile(out, in, NULL, 64 * MIB) >= 0, "copying %s", from);
    close(in);
    close(out);
}

static bool is_dots(const char *name)
{
    return strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
}

/* Objects never change, so the copy shares them, and keeps those that it has from last time. */
static void copy_folder(const char *from, const char *to)
{
    char source[PATH_MAX], copy[PATH_MAX];
    struct dirent **wanted = NULL, **had = NULL;
    int wanted_count = scandir(from, &wanted, NULL, alphasort), kept = 0;
    int had_count = scandir(to, &had, NULL, alphasort);
    if (had_count < 0)
        mkdir(to, 0777);
    for (int i = 0; i < had_count; free(had[i++])) {
        while (kept < wanted_count && strcmp(wanted[kept]->d_name, had[i]->d_name) < 0)
            kept++;
        struct dirent *twin = kept < wanted_count ? wanted[kept] : NULL;
        snprintf(copy, sizeof copy, "%s/%s", to, had[i]->d_name);
        if (!twin || strcmp(twin->d_name, had[i]->d_name) != 0)
            scratch_remove(copy);
        else if (twin->d_ino == had[i]->d_ino)
            twin->d_type = DT_UNKNOWN;
        else if (twin->d_type != DT_DIR)
            unlink(copy);
    }
    for (int i = 0; i < wanted_count; free(wanted[i++])) {
        const struct dirent *entry = wanted[i];
        snprintf(source, sizeof source, "%s/%s", from, entry->d_name);
        snprintf(copy, sizeof copy, "%s/%s", to, entry->d_name);
        if (entry->d_type == DT_REG && text_starts_with(entry->d_name, "catalog.db"))
            copy_file(source, copy);
        else if (entry->d_type == DT_REG)
            cr_assert_eq(link(source, copy), 0);
        else if (entry->d_type == DT_DIR && !is_dots(entry->d_name))
            copy_folder(source, copy);
    }
    free(wanted);
    free(had);
}

void sample_copy_store(const char *from, const char *to)
{
    if (access(from, F_OK) == 0)
        copy_folder(from, to);
    else
        scratch_remove(to);
    sample_vouch_for_catalog(to);
}

void sample_vouch_for_catalog(const char *folder)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/catalog.db", folder);
    if (access(path, F_OK) != 0)
        return;
    struct catalog_files files = {0};
    struct pagefile pagefile;
    int lock;
    expect_ok(files_name(&files, path));
    expect_ok(files_lock(&files, &lock, 0));
    if (pagefile_open_and_hold(&pagefile, &files, 0) == CKPT_OK)
        expect_ok(pagefile_seal(&pagefile, lock));
    pagefile_close(&pagefile);
    files_unlock(lock);
    arena_free(&files.arena);
}
