#include "tests/support/fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

ckpt_store *fixture_store_with(const char *folder, ckpt_store_options options)
{
    options.struct_size = sizeof options;
    ckpt_store *store;
    expect_ok(ckpt_store_open(&store, faults_address(scratch_path(folder)), &options));
    return store;
}

ckpt_store *fixture_store(const char *folder)
{
    return fixture_store_with(folder, (ckpt_store_options){0});
}

ckpt_run *fixture_run_with(ckpt_store *store, const char *name, ckpt_run_options options)
{
    options.struct_size = sizeof options;
    ckpt_run *run;
    expect_ok(ckpt_run_open(&run, store, name, &options));
    return run;
}

ckpt_run *fixture_run(ckpt_store *store, const char *name)
{
    return fixture_run_with(store, name, (ckpt_run_options){0});
}

void fixture_in_memory(void)
{
    setenv("TMPDIR", "/dev/shm", 1);
}

/* The blocks stay reachable from a list, so the leak checker passes over them. */
void *fixture_alloc(size_t size)
{
    struct block {
        struct block *next;
        max_align_t bytes[];
    };
    static _Atomic(struct block *) blocks;
    struct block *block = calloc(1, sizeof *block + size);
    if (!block)
        abort();
    block->next = atomic_exchange(&blocks, block);
    return block->bytes;
}

uint64_t fixture_random(uint64_t *seed)
{
    uint64_t value = *seed += 0x9e3779b97f4a7c15u;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9u;
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebu;
    return value ^ (value >> 31);
}

void fixture_fill(void *bytes, size_t size, uint64_t seed)
{
    size_t at = 0;
    for (; size - at >= sizeof seed; at += sizeof seed) {
        uint64_t value = fixture_random(&seed);
        memcpy((uint8_t *)bytes + at, &value, sizeof value);
    }
    for (; at < size; at++)
        ((uint8_t *)bytes)[at] = (uint8_t)fixture_random(&seed);
}

ckpt_piece fixture_tensor(const char *name, size_t size, uint64_t seed)
{
    int64_t *shape = fixture_alloc(sizeof *shape);
    *shape = (int64_t)size;
    ckpt_piece piece = {.struct_size = sizeof piece,
                        .name = name,
                        .dtype = CKPT_U8,
                        .ndim = 1,
                        .shape = shape,
                        .data = fixture_alloc(size),
                        .size = size};
    fixture_fill(piece.data, size, seed);
    return piece;
}

int fixture_submit(ckpt_op **op, ckpt_run *run, int64_t step, const ckpt_piece *pieces,
                   size_t count)
{
    ckpt_save *save;
    TRY(ckpt_save_begin(&save, run, step, NULL));
    ckpt_save_add(save, pieces, count); /* submitting repeats its failure */
    return ckpt_save_submit(op, save);
}

int fixture_compare(ckpt_store *store, const char *address, const ckpt_piece *pieces, size_t count)
{
    ckpt_checkpoint *checkpoint;
    TRY(ckpt_checkpoint_open(&checkpoint, store, address));
    ckpt_piece *wanted = fixture_alloc(count * sizeof *wanted);
    for (size_t i = 0; i < count; i++) {
        wanted[i] = pieces[i];
        wanted[i].data = calloc(1, pieces[i].size + !pieces[i].size);
    }
    struct failure result = {0};
    failure_keep(&result, ckpt_checkpoint_load(checkpoint, wanted, count));
    ckpt_checkpoint_close(checkpoint);
    const char *wrong = NULL;
    for (size_t i = 0; i < count; i++) {
        if (pieces[i].size && memcmp(wanted[i].data, pieces[i].data, pieces[i].size) != 0)
            wrong = pieces[i].name;
        free(wanted[i].data);
    }
    if (result.status == CKPT_OK && wrong)
        cr_assert_fail("%s of %s loaded with other bytes than were saved", wrong, address);
    return failure_raise(&result);
}

int fixture_finish(ckpt_op *op)
{
    struct failure result = {0};
    failure_keep(&result, ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_op_close(op);
    return failure_raise(&result);
}

ckpt_progress fixture_progress(ckpt_op *op)
{
    ckpt_progress progress = CKPT_PROGRESS_INIT;
    expect_ok(ckpt_op_wait(op, CKPT_FOREVER));
    expect_ok(ckpt_op_progress(&progress, op));
    ckpt_op_close(op);
    return progress;
}

const char *fixture_steps(ckpt_store *store, const char *run)
{
    ckpt_list *list;
    int rc = ckpt_store_list(&list, store, run, 0);
    if (rc == CKPT_ENOTFOUND)
        return "";
    expect_ok(rc);
    const char *text = "";
    for (size_t i = 0; i < ckpt_list_count(list); i++)
        text = scratch_format("%s%s%" PRId64, text, i ? " " : "", ckpt_list_get(list, i)->step);
    ckpt_list_free(list);
    return text;
}

static void add_file(struct fixture_files *files, const char *path, uint64_t size)
{
    if ((files->count & (files->count - 1)) == 0) {
        const char **grown = fixture_alloc((2 * files->count + 1) * sizeof *grown);
        for (size_t i = 0; i < files->count; i++)
            grown[i] = files->paths[i];
        files->paths = grown;
    }
    files->paths[files->count++] = path;
    files->bytes += size;
}

/* Files may vanish meanwhile, since cleanup runs in the background. */
static void find_files(struct fixture_files *files, const char *folder, size_t key_at,
                       const char *part)
{
    struct dirent **names = NULL;
    int count = scandir(folder, &names, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const char *path = scratch_format("%s/%s", folder, names[i]->d_name);
        struct stat info;
        bool found = names[i]->d_name[0] != '.' && stat(path, &info) == 0;
        if (found && S_ISDIR(info.st_mode))
            find_files(files, path, key_at, part);
        else if (found && strstr(path + key_at, part))
            add_file(files, path, (uint64_t)info.st_size);
        free(names[i]);
    }
    free(names);
}

struct fixture_files fixture_objects(const char *folder, const char *part)
{
    struct fixture_files files = {0};
    const char *root = scratch_path(folder);
    find_files(&files, root, strlen(root) + 1, part);
    return files;
}

void fixture_flip(const char *path, int64_t offset)
{
    chmod(path, 0644);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    cr_assert(fd >= 0, "cannot open %s", path);
    off_t at = offset < 0 ? lseek(fd, offset, SEEK_END) : offset;
    uint8_t byte = 0;
    cr_assert(pread(fd, &byte, 1, at) == 1, "%s has no byte at %" PRId64, path, offset);
    byte ^= 0xff;
    cr_assert(pwrite(fd, &byte, 1, at) == 1);
    close(fd);
}
