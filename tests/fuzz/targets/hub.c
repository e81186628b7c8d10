/* The Hub's replies while a repository is pinned and listed, and a range of a file is read. The
 * same text also stands for the file of logins, and for a path in a variable. */
#include "backends/expand.h"
#include "backends/hub/internal.h"
#include "backends/key.h"
#include "base/text.h"
#include "tests/fuzz/harness/server.h"

#include <curl/curl.h>

#define DIGITS "0123456789abcdef0123456789abcdef"
#define OK "HTTP/1.1 200 OK\r\n\r\n"
#define COMMIT OK "{\"sha\": \"" DIGITS "01234567\"}" FIELD_BREAK
#define RANGE(size) "HTTP/1.1 206 Partial\r\nContent-Range: bytes 1-4/" size "\r\n\r\n1234"

static void seed(struct buffer_list *seeds)
{
    seeds_add_text(seeds, "[a]\nhf_token = $HOME/${HOME}${\n[b]\r\nhf_token=t\r\n"
                          "refresh_token = r\nexpires_at = 1\n\n[c]\n");
    seeds_add_text(seeds, COMMIT OK "[{\"type\": \"file\", \"path\": \"d/a\", \"size\": 5, "
                                    "\"oid\": \"" DIGITS "01234567\"}]" FIELD_BREAK RANGE("5"));
    seeds_add_text(
        seeds,
        "HTTP/1.1 307 Moved\r\nLocation: /b\r\nX-Error-Code: GatedRepo\r\n\r\n" FIELD_BREAK COMMIT
        "HTTP/1.1 200 OK\r\nLink: </2>; rel=\"next\"\r\nRateLimit: \"a\";r=0;t=5\r\n\r\n"
        "[{\"type\": \"directory\"}, {\"path\": \"d/b\", \"size\": 0}]" FIELD_BREAK OK
        "[{\"path\": \"d/a\", \"size\": 2000000, "
        "\"lfs\": {\"oid\": \"" DIGITS DIGITS "\"}}]" FIELD_BREAK
        "HTTP/1.1 302 Found\r\nLocation: http://127.0.0.1:81/a?b\r\n\r\n" FIELD_BREAK RANGE(
            "2000000"));
}

static bool part_is(CURLU *url, CURLUPart part, const char *wanted)
{
    char *text = NULL;
    bool same = curl_url_get(url, part, &text, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                strcmp(text, wanted) == 0;
    curl_free(text);
    return same;
}

/* The token goes to the Hub alone. */
static void watch(const char *url, const char *authorization)
{
    if (!*authorization)
        return;
    CURLU *parsed = curl_url();
    require(curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK);
    require(part_is(parsed, CURLUPART_HOST, "127.0.0.1") && part_is(parsed, CURLUPART_PORT, "80"));
    curl_url_cleanup(parsed);
}

static int count_bytes(void *arg, const void *bytes, size_t size)
{
    (void)bytes;
    *(uint64_t *)arg += size;
    return CKPT_OK;
}

static int read_range(struct hub_repo *repo, struct listed_file *file, const cancel_flag *cancel)
{
    if (file->file.size < 5)
        return CKPT_OK;
    uint64_t got = 0;
    int rc = hub_stream(repo, file, 1, 4, count_bytes, &got, cancel);
    require(rc == CKPT_OK ? got == 4 : got <= 4);
    return rc;
}

static bool read_as_settings(ckpt_bytes input)
{
    struct arena arena = {0};
    struct stored_login login;
    char *text = fuzz_text(input);
    require_ok(hub_login_find(&login, &arena, text, "t"));
    require(!login.start ||
            (login.start > text && login.start < login.end && login.end <= text + strlen(text)));
    require(!login.refresh_token || !strpbrk(login.refresh_token, "\r\n"));
    const char *path = expand_variables(&arena, text);
    require(path && (strchr(text, '$') || strcmp(path, text) == 0));
    bool found = login.start != NULL;
    mem_free(text);
    arena_free(&arena);
    return found;
}

static bool run(ckpt_bytes input)
{
    bool has_login = read_as_settings(input);
    const cancel_flag *cancel = server_script(input, watch);
    struct hub_repo *repo;
    if (hub_open(&repo, "hf://org/repo/d", 0, cancel) != CKPT_OK)
        return has_login;
    /* These name files in the cache. */
    require(text_is_hex(repo->commit, COMMIT_DIGITS));
    for (size_t i = 0; i < repo->file_count; i++) {
        struct listed_file *file = &repo->files[i];
        require(key_is_valid(file->file.path) && hub_find(repo, file->file.path) == &file->file);
        require(!file->checksum || text_is_hex(file->checksum, BLOB_LARGE_DIGITS) ||
                text_is_hex(file->checksum, BLOB_GIT_DIGITS));
    }
    bool valid = repo->file_count > 0 && read_range(repo, repo->files, cancel) == CKPT_OK;
    hub_close(repo);
    return valid;
}

const struct fuzz_target fuzz_hub = {"hub", seed, run};
