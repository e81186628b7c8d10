/* Sources that change under a reader, and destinations that must stay whole or untouched. */
#include "engine/files/files.h"
#include "tests/support/scratch.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static void put(const char *name, const char *text)
{
    scratch_write(scratch_path(name), text, strlen(text));
}

static const char *get(const char *name)
{
    char text[64] = "";
    FILE *file = fopen(scratch_path(name), "re");
    cr_assert_not_null(file, "%s is missing", name);
    size_t size = fread(text, 1, sizeof text, file);
    fclose(file);
    return scratch_format("%.*s", (int)size, text);
}

static size_t count_names(const char *name)
{
    DIR *folder = opendir(scratch_path(name));
    cr_assert_not_null(folder);
    size_t count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count - 2;
}

Test(source, a_file_that_changes_size_or_time_is_not_read_on)
{
    for (int change = 0; change < 3; change++) {
        const char *path = scratch_path("weights");
        put("weights", "abcdef");
        struct timespec times[2] = {{.tv_sec = 1000}, {.tv_sec = 1000}};
        cr_assert_eq(utimensat(AT_FDCWD, path, times, 0), 0);
        struct file_source *source;
        expect_ok(source_open(&source, path, &(struct source_options){0}));
        const struct source_file *file = source_list(source)->files.items;
        char bytes[2];
        expect_ok(source_read(file, 1, bytes, 2, NULL));
        cr_assert_arr_eq(bytes, "bc", 2);

        const off_t sizes[] = {4, 8, 6};
        cr_assert_eq(truncate(path, sizes[change]), 0);
        times[1].tv_sec += change == 2;
        cr_assert_eq(utimensat(AT_FDCWD, path, times, 0), 0);
        expect_error(source_read(file, 0, bytes, 2, NULL), CKPT_ECONFLICT, "weights changed while");
        source_close(source);
    }
}

static int open_with(struct file_destination **out, const char *name,
                     const struct destination_file *files, size_t count, const cancel_flag *cancel)
{
    struct destination_options options = {files, count, .overwrite = true, .cancel = cancel};
    return destination_open(out, scratch_path(name), &options);
}

static const struct destination_file two_files[] = {{.path = "a", .size = 3},
                                                    {.path = "in/b", .size = 3}};

static struct file_destination *write_two_files(const char *name, const cancel_flag *cancel)
{
    struct file_destination *out;
    expect_ok(open_with(&out, name, two_files, 2, cancel));
    for (size_t i = 0; i < 2; i++) {
        expect_ok(destination_write(out, &two_files[i], 1, "ew", 2));
        expect_ok(destination_write(out, &two_files[i], 0, "n", 1));
    }
    return out;
}

Test(destination, nothing_has_its_name_before_the_commit)
{
    struct file_destination *out = write_two_files("deep/./er//", NULL);
    cr_assert_neq(access(scratch_path("deep"), F_OK), 0);
    expect_ok(destination_commit(out));
    destination_close(out);
    cr_assert_str_eq(get("deep/er/a"), "new");
    cr_assert_str_eq(get("deep/er/in/b"), "new");
    cr_assert_eq(count_names("."), 1);
}

Test(destination, a_canceled_export_leaves_nothing)
{
    cancel_flag cancel = false;
    struct file_destination *out = write_two_files("deep/er", &cancel);
    cancel = true;
    expect_error(destination_commit(out), CKPT_ECANCELED, "canceled");
    destination_close(out);
    cr_assert_eq(count_names("."), 0);
}

Test(destination, a_commit_that_fails_half_way_puts_the_old_files_back)
{
    put("a", "old");
    struct file_destination *out = write_two_files(".", NULL);
    put("in", "a file in the folder's place");
    cr_assert_neq(destination_commit(out), CKPT_OK);
    destination_close(out);
    cr_assert_str_eq(get("a"), "old");
    cr_assert_eq(count_names("."), 2);
}

Test(destination, a_file_that_appears_meanwhile_is_not_replaced)
{
    struct file_destination *out;
    struct destination_options options = {.files = &(struct destination_file){.path = ""},
                                          .count = 1};
    expect_ok(destination_open(&out, scratch_path("x"), &options));
    put("x", "theirs");
    expect_error(destination_commit(out), CKPT_EEXISTS, "/x");
    destination_close(out);
    cr_assert_str_eq(get("x"), "theirs");
}

Test(destination, stored_names_cannot_lead_outside)
{
    const char *names[] = {"../x", "a/../../x", scratch_path("x"), "a//b", ".", ""};
    struct file_destination *out;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct destination_file files[] = {{.path = "fine"}, {.path = names[i]}};
        expect_error(open_with(&out, "out", files, 2, NULL), CKPT_EINVAL, "leads outside");
    }
    struct destination_file clashing[] = {{.path = "a"}, {.path = "a/b"}};
    expect_error(open_with(&out, "out", clashing, 2, NULL), CKPT_EINVAL,
                 "a would be written twice");
    cr_assert_eq(count_names("."), 0);
}

Test(destination, links_in_it_are_never_written_through)
{
    cr_assert(mkdir(scratch_path("out"), 0777) == 0 && mkdir(scratch_path("other"), 0777) == 0);
    put("other/a", "old");
    cr_assert_eq(symlink("../other", scratch_path("out/in")), 0);
    cr_assert_eq(symlink("../other/a", scratch_path("out/a")), 0);
    struct file_destination *out;
    expect_error(open_with(&out, "out", two_files, 2, NULL), CKPT_EEXISTS, "in is a symbolic link");

    cr_assert_eq(unlink(scratch_path("out/in")), 0);
    out = write_two_files("out", NULL);
    expect_ok(destination_commit(out));
    destination_close(out);
    cr_assert_str_eq(get("out/a"), "new");
    cr_assert_str_eq(get("other/a"), "old");
    cr_assert_eq(count_names("out"), 2);
}
