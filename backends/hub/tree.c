/* Pinning a revision to a commit, and listing that commit's files.
 *
 * A listing from any source first takes the form in which huggingface_hub caches it: an object
 * that maps each path to its size and checksums. Nothing in it is trusted before it is checked. */
#include "backends/hub/internal.h"

#include "backends/key.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    TREE_FORMAT = 1,
    MOST_FILES = 500000,
    MOST_PAGES = 20000
};

static void begin_api_url(struct buffer *url, const struct hub_repo *repo, const char *call)
{
    url->size = 0;
    buffer_printf(url, "%s/api/%ss/%s/%s/", repo->settings.endpoint, repo->address.type,
                  repo->address.id, call);
}

static int ask_for_commit(struct hub_repo *repo, const cancel_flag *cancel)
{
    struct buffer url = {0};
    begin_api_url(&url, repo, "revision");
    url_encode(&url, repo->address.revision);
    buffer_printf(&url, "?expand=sha");
    json_t *reply;
    int rc = hub_get_json(&reply, repo, &url, cancel);
    buffer_free(&url);
    TRY(rc);
    const char *commit = json_string_value(json_object_get(reply, "sha"));
    if (text_is_hex(commit, COMMIT_DIGITS))
        memcpy(repo->commit, commit, sizeof repo->commit);
    else
        rc = fail(CKPT_EIO, "the Hub named the commit '%.100s', which is no commit id",
                  commit ? commit : "");
    json_decref(reply);
    return rc;
}

static int pin(struct hub_repo *repo, const cancel_flag *cancel)
{
    char path[PATH_MAX], text[2 * COMMIT_DIGITS];
    const char *commit = repo->address.revision;
    if (repo->settings.offline && !text_is_hex(commit, COMMIT_DIGITS)) {
        TRY(hub_cache_path(path, repo, "refs", repo->address.revision));
        commit = hub_read_text(text, sizeof text, path) == 0 ? text : "";
    }
    if (!text_is_hex(commit, COMMIT_DIGITS))
        return ask_for_commit(repo, cancel);
    memcpy(repo->commit, commit, sizeof repo->commit);
    return CKPT_OK;
}

/* ---- From the Hub ---- */

static int add_to_tree(json_t *files, const char *path, json_t *info)
{
    if (json_object_set_new_nocheck(files, path, info) != 0)
        return fail(CKPT_ENOMEM, "out of memory while listing the repository");
    if (json_object_size(files) > MOST_FILES)
        return fail(CKPT_ELIMIT, "its files are past the limit of %d", MOST_FILES);
    return CKPT_OK;
}

static int add_page(json_t *files, const json_t *page)
{
    if (!json_is_array(page))
        return fail(CKPT_EIO, "the Hub's listing is not a list of files");
    for (size_t i = 0; i < json_array_size(page); i++) {
        const json_t *item = json_array_get(page, i), *large = json_object_get(item, "lfs");
        const char *type = json_string_value(json_object_get(item, "type"));
        const char *path = json_string_value(json_object_get(item, "path"));
        if (type && strcmp(type, "file") != 0)
            continue;
        json_t *info = json_pack(
            "{sO* sO* sO* sO* sO*}", "size", json_object_get(item, "size"), "blob_id",
            json_object_get(item, "oid"), "lfs_sha256", json_object_get(large, "oid"), "lfs_size",
            json_object_get(large, "size"), "xet_hash", json_object_get(item, "xetHash"));
        TRY(add_to_tree(files, path ? path : "", info));
    }
    return CKPT_OK;
}

/* Lists below the first `size` bytes of the address's path. `*cut` tells if pages were left. */
static int ask_for_tree(json_t *files, bool *cut, struct hub_repo *repo, size_t size,
                        unsigned most_pages, const cancel_flag *cancel)
{
    const char *folder = arena_format(&repo->arena, "%.*s", (int)size, repo->address.path);
    if (!folder)
        return CKPT_ENOMEM;
    struct buffer url = {0};
    begin_api_url(&url, repo, "tree");
    buffer_printf(&url, "%s%s", repo->commit, size ? "/" : "");
    url_encode(&url, folder);
    buffer_printf(&url, "?recursive=true&expand=false");
    int rc = buffer_status(&url);
    for (unsigned done = 0; rc == CKPT_OK && url.size > 0 && done < most_pages; done++) {
        json_t *page;
        rc = hub_get_json(&page, repo, &url, cancel);
        if (rc == CKPT_OK)
            rc = add_page(files, page);
        json_decref(page);
    }
    *cut = url.size > 0;
    buffer_free(&url);
    return rc;
}

/* Each page counts against a quota, so of a large repository only the folder in question is listed.
 */
static int ask_for_files(json_t *files, bool *whole, struct hub_repo *repo,
                         const cancel_flag *cancel)
{
    const char *path = repo->address.path, *slash = strrchr(path, '/');
    bool cut;
    TRY(ask_for_tree(files, &cut, repo, 0, *path ? 1 : MOST_PAGES, cancel));
    *whole = !cut;
    if (cut && *path) {
        int rc = ask_for_tree(files, &cut, repo, strlen(path), MOST_PAGES, cancel);
        if (rc == CKPT_ENOTFOUND)
            rc = ask_for_tree(files, &cut, repo, slash ? (size_t)(slash - path) : 0, MOST_PAGES,
                              cancel);
        if (rc != CKPT_OK)
            return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
    }
    return cut ? fail(CKPT_ELIMIT, "its listing is past the limit of %d pages", MOST_PAGES)
               : CKPT_OK;
}

/* ---- From the cache ---- */

/* NULL if the cache has no listing that this release can read. */
static json_t *read_cached_tree(const struct hub_repo *repo)
{
    char path[PATH_MAX], name[COMMIT_DIGITS + sizeof ".json"];
    snprintf(name, sizeof name, "%s.json", repo->commit);
    FILE *file = hub_cache_path(path, repo, "trees", name) == CKPT_OK ? fopen(path, "re") : NULL;
    if (!file)
        return NULL;
    json_t *tree = json_loadf(file, 0, NULL), *files = json_object_get(tree, "files");
    fclose(file);
    bool known = json_integer_value(json_object_get(tree, "format_version")) == TREE_FORMAT;
    files = known && json_is_object(files) ? json_incref(files) : NULL;
    json_decref(tree);
    return files;
}

/* Files that were fetched one by one leave no listing. */
static int walk_snapshot(json_t *files, const struct hub_repo *repo)
{
    char root[PATH_MAX];
    TRY(hub_cache_path(root, repo, "snapshots", repo->commit));
    FTS *walk = fts_open((char *[]){root, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!walk)
        return fail_errno(errno, "cannot list %s", root);
    int rc = CKPT_OK;
    for (const FTSENT *found; rc == CKPT_OK && (found = fts_read(walk));) {
        if (found->fts_info == FTS_F && found->fts_level > 0)
            rc = add_to_tree(files, found->fts_path + strlen(root) + 1,
                             json_pack("{sI}", "size", (json_int_t)found->fts_statp->st_size));
        else if (found->fts_info == FTS_DNR || found->fts_info == FTS_ERR)
            rc = fail_errno(found->fts_errno, "cannot list %s", found->fts_path);
    }
    fts_close(walk);
    return rc;
}

/* ---- Checking ---- */

static int take_file(struct hub_repo *repo, const char *path, const json_t *info)
{
    const json_t *size = json_object_get(info, "size"),
                 *large = json_object_get(info, "lfs_sha256");
    if (!key_is_valid(path))
        return fail(CKPT_EIO, "the listing names '%.200s', which is no path inside the repository",
                    path);
    if (!json_is_integer(size) || json_integer_value(size) < 0)
        return fail(CKPT_EIO, "the listing gives no size for %s", path);
    struct listed_file *file = &repo->files[repo->file_count];
    file->file =
        (struct hub_file){arena_strdup(&repo->arena, path), (uint64_t)json_integer_value(size)};
    bool is_large = json_is_string(large);
    const char *checksum = json_string_value(is_large ? large : json_object_get(info, "blob_id"));
    bool valid = text_is_hex(checksum, is_large ? BLOB_LARGE_DIGITS : BLOB_GIT_DIGITS);
    file->checksum = valid ? arena_strdup(&repo->arena, checksum) : NULL;
    if (!file->file.path || (valid && !file->checksum))
        return CKPT_ENOMEM;
    repo->file_count++;
    return CKPT_OK;
}

static int compare_files(const void *a, const void *b)
{
    return strcmp(((const struct hub_file *)a)->path, ((const struct hub_file *)b)->path);
}

static int take_files(struct hub_repo *repo, json_t *files)
{
    repo->files = arena_alloc(&repo->arena, json_object_size(files), sizeof *repo->files);
    if (!repo->files)
        return CKPT_ENOMEM;
    int rc = CKPT_OK;
    for (void *at = json_object_iter(files); at && rc == CKPT_OK;
         at = json_object_iter_next(files, at))
        rc = take_file(repo, json_object_iter_key(at), json_object_iter_value(at));
    sort_items(repo->files, repo->file_count, sizeof *repo->files, compare_files);
    for (size_t i = 0; i < repo->file_count; i++)
        pthread_mutex_init(&repo->files[i].lock, NULL);
    return rc;
}

/* A listing whose checksums were withheld must not outlive the refusal. */
static void keep_for_cache(struct hub_repo *repo, json_t *files)
{
    for (size_t i = 0; i < repo->file_count; i++)
        if (!repo->files[i].checksum)
            return;
    json_t *tree = json_pack("{si sO}", "format_version", TREE_FORMAT, "files", files);
    size_t size = json_dumpb(tree, NULL, 0, JSON_COMPACT);
    repo->tree_text = size ? arena_alloc(&repo->arena, size + 1, 1) : NULL;
    if (repo->tree_text)
        json_dumpb(tree, repo->tree_text, size, JSON_COMPACT);
    json_decref(tree);
}

int hub_pin_and_list(struct hub_repo *repo, const cancel_flag *cancel)
{
    TRY(pin(repo, cancel));
    json_t *files = read_cached_tree(repo);
    bool known = files != NULL, whole = false;
    if (!known && !(files = json_object()))
        return fail(CKPT_ENOMEM, "out of memory while listing the repository");
    int rc = !known && repo->settings.offline ? walk_snapshot(files, repo) : CKPT_OK;
    if (rc == CKPT_OK && !known && json_object_size(files) == 0)
        rc = ask_for_files(files, &whole, repo, cancel);
    if (rc == CKPT_OK)
        rc = take_files(repo, files);
    if (rc == CKPT_OK && whole)
        keep_for_cache(repo, files);
    json_decref(files);
    return rc;
}
