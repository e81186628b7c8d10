/* The permissions of what is made in a store. */
#include "tests/backends/objects.h"
#include "tests/support/upkeep.h"

#include <ftw.h>
#include <sqlite3.h>
#include <sys/stat.h>
#include <unistd.h>

static void make_folder(const char *name, mode_t mode)
{
    cr_assert(mkdir(scratch_path(name), 0) == 0 && chmod(scratch_path(name), mode) == 0);
}

static struct {
    mode_t file, folder;
    int seen;
} wanted;

static int check_mode(const char *path, const struct stat *info, int type, struct FTW *place)
{
    mode_t mode = info->st_mode & ALLPERMS;
    if (place->level > 0)
        cr_assert_eq(mode, type == FTW_D ? wanted.folder : wanted.file, "%s is %o", path, mode);
    wanted.seen++;
    return 0;
}

/* Of the marker, the log, a save, the reserve and the catalog. */
static void expect_modes(const char *name, mode_t mask, mode_t file, mode_t folder)
{
    umask(mask);
    ckpt_store *store = fixture_store(name);
    save_steps(store, "run", 1, 1);
    ckpt_store_close(store);
    cr_assert_eq(access(scratch_format("%s/catalog.db", scratch_path(name)), F_OK), 0);
    wanted.file = file;
    wanted.folder = folder;
    wanted.seen = 0;
    cr_assert_eq(nftw(scratch_path(name), check_mode, 8, FTW_PHYS), 0);
    cr_assert_gt(wanted.seen, 25);
}

Test(posix_sharing, a_shared_store_gives_its_group_bits_and_the_umask_gives_the_rest)
{
    make_folder("strict", 02775);
    expect_modes("strict", 077, 0660, 02770);
    make_folder("usual", 02770);
    expect_modes("usual", 022, 0664, 02775);
}

Test(posix_sharing, any_other_store_follows_the_umask)
{
    make_folder("only setgid", 02755);
    expect_modes("only setgid", 077, 0600, 02700);
    make_folder("only writable", 0775);
    expect_modes("only writable", 022, 0644, 0755);
    make_folder("team", 02775);
    expect_modes("team/new", 077, 0600, 02700);
    expect_modes("plain", 002, 0664, 0775);
}

Test(posix_sharing, a_folder_that_a_killed_put_left_unnamed_is_only_a_leftover)
{
    make_folder("store", 02775);
    struct storage *io = objects_open(scratch_path("store"));
    expect_ok(objects_put(io, "saves/a/k", "x", 0));
    const char *left = "store/saves/.ckpt-tmp-0123456789abcdefb";
    make_folder(left, 0);
    expect_ok(objects_put(io, "saves/b/k", "x", 0));
    cr_assert_null(strstr(objects_keys(io, "", ""), "tmp"));
    expect_ok(storage_clear_debris(io, "saves/", 0, NULL));
    cr_assert_neq(access(scratch_path(left), F_OK), 0);
    cr_assert_str_eq(objects_text(io, "saves/b/k"), "x");
    storage_close(io);
}

enum {
    TEAM = 61000,
    ANN,
    BOB
};

static void become(uid_t user, mode_t mask)
{
    cr_assert(seteuid(0) == 0 && setegid(user ? TEAM : 0) == 0 && seteuid(user) == 0);
    umask(mask);
}

static void become_root(void)
{
    if (getuid() == 0)
        become(0, 022);
}

static void make_team_store(void)
{
    if (getuid() != 0 || chown(scratch_path(""), ANN, TEAM) != 0)
        cr_skip_test("this user may not act as others");
    cr_assert_eq(chmod(scratch_path(""), 0750), 0);
    become(ANN, 077);
    make_folder("store", 02770);
}

static void save_as(uid_t user, mode_t mask, int64_t step)
{
    become(user, mask);
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = open_job(store, "run", RULES(LAST(1)));
    must_resume(run, NULL);
    expect_ok(save_step(run, step));
    ckpt_run_close(run);
    ckpt_store_close(store);
}

static int latest_step_in_catalog(void)
{
    sqlite3 *client;
    sqlite3_stmt *query = NULL;
    sqlite3_open_v2(scratch_path("store/catalog.db"), &client, SQLITE_OPEN_READONLY, NULL);
    sqlite3_prepare_v2(client, "SELECT latest_step FROM runs", -1, &query, NULL);
    int step = sqlite3_step(query) == SQLITE_ROW ? sqlite3_column_int(query, 0) : -1;
    sqlite3_finalize(query);
    sqlite3_close(client);
    return step;
}

Test(posix_sharing, teammates_save_remove_and_query_whatever_their_umasks, .fini = become_root)
{
    make_team_store();
    for (int step = 1; step <= 4; step++) {
        save_as(step % 2 ? ANN : BOB, step % 2 ? 077 : 022, step);
        become(step % 2 ? BOB : ANN, 077);
        cr_assert_eq(latest_step_in_catalog(), step);
        expect_whole_and_clean("store");
    }
}

Test(posix_sharing, a_teammate_replaces_a_catalog_that_lacks_the_group_bits, .fini = become_root)
{
    make_team_store();
    save_as(ANN, 022, 1);
    cr_assert_eq(chmod(scratch_path("store/catalog.db"), 0644), 0);
    cr_assert_eq(chmod(scratch_path("store/catalog.db-lock"), 0644), 0);
    save_as(BOB, 077, 2);
    become(ANN, 022);
    cr_assert_eq(latest_step_in_catalog(), 2);
}
