/* A draft: a hidden place where a caller writes one file or folder itself, and from which that is
 * renamed to its destination once it is whole. */
#include "engine/files/draft.h"
#include "engine/files/local.h"
#include "engine/store/store.h"

#include <chunkpoint/bindings.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct ckpt_draft {
    pid_t owner;
    char *destination; /* without a final slash */
    const char *parent, *path;
    int root;
    struct draft_folder hidden;
    struct arena arena;
};

static int open_draft(ckpt_draft *draft, const char *address)
{
    if (!local_is_address(address))
        return fail(CKPT_EINVAL, "a draft is for a path, not for %s", address);
    TRY(local_path(&draft->destination, &draft->arena, address));
    char *final = draft->destination;
    for (size_t size = strlen(final); size > 0 && final[size - 1] == '/';)
        final[--size] = '\0';
    if (!path_is_contained(path_name(final)))
        return fail(CKPT_EINVAL, "'%s' names nothing that a draft could replace", address);
    char *folder = arena_format(&draft->arena, "%s/", final);
    draft->parent = arena_format(&draft->arena, "%.*s.", path_folder_size(final), final);
    if (!folder || !draft->parent)
        return CKPT_ENOMEM;
    draft_sweep(folder);
    folder[strlen(final)] = '\0';
    draft->root = local_open_deepest(folder);
    int error = draft->root < 0 ? errno : draft_open(&draft->hidden, draft->root);
    if (error)
        return fail_errno(error, "cannot write to %s", address);
    draft->path = arena_format(&draft->arena, "%s%s/" DRAFT_NEW, folder, draft->hidden.name);
    return draft->path ? CKPT_OK : CKPT_ENOMEM;
}

int ckpt_draft_open(ckpt_draft **draft, const char *destination)
{
    REQUIRE(draft);
    *draft = NULL;
    REQUIRE(destination);
    ckpt_draft *opened = mem_alloc(1, sizeof *opened);
    if (!opened)
        return CKPT_ENOMEM;
    *opened = (ckpt_draft){.owner = getpid(), .root = -1};
    int rc = open_draft(opened, destination);
    if (rc == CKPT_OK)
        *draft = opened;
    else
        ckpt_draft_close(opened);
    return rc;
}

const char *ckpt_draft_path(const ckpt_draft *draft)
{
    return draft ? draft->path : NULL;
}

static bool is_folder(int parent, const char *path)
{
    struct stat status;
    return fstatat(parent, path, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(status.st_mode);
}

/* Returns an errno value. A file is replaced in one step, and so is a folder, except on a
 * filesystem that cannot exchange two. */
static int place(const ckpt_draft *draft)
{
    int hidden = draft->hidden.folder;
    const char *final = draft->destination;
    bool makes_way = is_folder(hidden, DRAFT_NEW) && is_folder(AT_FDCWD, final);
    if (makes_way && renameat2(hidden, DRAFT_NEW, AT_FDCWD, final, RENAME_EXCHANGE) == 0)
        return 0;
    if (makes_way && renameat(AT_FDCWD, final, hidden, DRAFT_OLD) != 0)
        return errno;
    int error = renameat(hidden, DRAFT_NEW, AT_FDCWD, final) != 0 ? errno : 0;
    if (error && makes_way)
        renameat(hidden, DRAFT_OLD, AT_FDCWD, final);
    return error;
}

int ckpt_draft_commit(ckpt_draft *draft)
{
    REQUIRE(draft);
    TRY(fork_check(draft->owner));
    int hidden = draft->hidden.folder;
    int error = local_sync(hidden, DRAFT_NEW, is_folder(hidden, DRAFT_NEW));
    if (!error)
        error = place(draft);
    if (!error)
        error = local_sync(AT_FDCWD, draft->parent, true);
    return error ? fail_errno(error, "cannot write %s", draft->destination) : CKPT_OK;
}

void ckpt_draft_close(ckpt_draft *draft)
{
    if (!draft || draft->owner != getpid())
        return;
    draft_close(&draft->hidden);
    if (draft->root >= 0)
        close(draft->root);
    arena_free(&draft->arena);
    mem_free(draft);
}
