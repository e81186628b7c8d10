/* Renewing the login of `hf auth login`. The file stored_tokens, beside the token's own, has a
 * section with its refresh token and expiry. The Hub may take a refresh token only once, so the new
 * one must be saved, under the lock that huggingface_hub takes. */
#include "backends/hub/internal.h"

#include "backends/path.h"
#include "base/file.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The public id of the `hf` command, to which the refresh token was issued. */
#define CLIENT_ID "26be6b09-91c5-47da-9861-d2d2bb7a7e36"

enum {
    FILE_LIMIT = 256 * 1024,
    RENEW_EARLY_S = 3600,
    RENEW_MS = 10000
};

struct renewal {
    struct hub_repo *repo;
    struct arena *arena;
    const char *path; /* of stored_tokens */
    char *text;       /* what that holds */
    struct stored_login login;
    struct buffer form, rewritten;
    struct http_response response;
    json_t *reply;
};

static const char *next_line(const char *line)
{
    line += strcspn(line, "\n");
    return line + (*line != 0);
}

/* Where the value starts, if the line sets `name`. */
static const char *value_of(const char *line, const char *name)
{
    if (!text_starts_with(line, name))
        return NULL;
    line += strlen(name) + strspn(line + strlen(name), " \t");
    return *line == '=' ? line + 1 + strspn(line + 1, " \t") : NULL;
}

static int read_field(const char **out, struct arena *arena, const struct stored_login *section,
                      const char *name)
{
    *out = NULL;
    for (const char *line = section->start; line < section->end; line = next_line(line)) {
        const char *value = value_of(line, name);
        if (value && !(*out = arena_format(arena, "%.*s", (int)strcspn(value, " \t\r\n"), value)))
            return CKPT_ENOMEM;
    }
    return CKPT_OK;
}

int hub_login_find(struct stored_login *out, struct arena *arena, const char *text,
                   const char *token)
{
    *out = (struct stored_login){0};
    while (*text) {
        struct stored_login section = {.start = next_line(text)};
        for (text = section.start; *text && *text != '[';)
            text = next_line(text);
        section.end = text;
        const char *stored;
        TRY(read_field(&stored, arena, &section, "hf_token"));
        if (stored && strcmp(stored, token) == 0) {
            *out = section;
            TRY(read_field(&out->refresh_token, arena, &section, "refresh_token"));
            return read_field(&out->expires_at, arena, &section, "expires_at");
        }
    }
    return CKPT_OK;
}

/* A file that cannot be read has no login to renew. */
static int read_login(struct renewal *renewal)
{
    if (hub_read_text(renewal->text, FILE_LIMIT, renewal->path) != 0 ||
        strlen(renewal->text) > FILE_LIMIT / 2)
        *renewal->text = 0;
    return hub_login_find(&renewal->login, renewal->arena, renewal->text,
                          renewal->repo->settings.token);
}

static bool expires_within(const struct stored_login *login, int64_t seconds)
{
    return login->refresh_token && login->expires_at &&
           strtoll(login->expires_at, NULL, 10) <= clock_wall_ms() / 1000 + seconds;
}

/* In one step, since other processes read it without the lock. Returns an errno value. */
static int write_secret(const char *path, const char *text)
{
    char target[PATH_MAX], temporary[PATH_MAX + 8];
    if (!realpath(path, target))
        return errno;
    snprintf(temporary, sizeof temporary, "%s.XXXXXX", target);
    int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return errno;
    int error = file_write_fully(fd, text, strlen(text), 0);
    if (!error && sync_descriptor(fd) != 0)
        error = errno;
    if (close(fd) != 0 && !error)
        error = errno;
    if (!error && rename(temporary, target) != 0)
        error = errno;
    if (error)
        unlink(temporary);
    return error;
}

static int save(const char *path, const char *text)
{
    int error = write_secret(path, text);
    return error ? fail_errno(error, "cannot write %s", path) : CKPT_OK;
}

/* No redirect is followed, so the refresh token goes to the endpoint alone. */
static int attempt_exchange(void *arg, const ckpt_call *call)
{
    struct renewal *renewal = arg;
    const char *header = "Content-Type: application/x-www-form-urlencoded";
    struct http_request request = {
        .method = "POST",
        .url = arena_format(renewal->arena, "%s/oauth/token", renewal->repo->settings.endpoint),
        .headers = &header,
        .header_count = 1,
        .parts = &(ckpt_bytes){renewal->form.data, renewal->form.size},
        .part_count = 1,
        .stall_ms = RENEW_MS,
        .body_limit = FILE_LIMIT / 4};
    if (!request.url)
        return CKPT_ENOMEM;
    TRY(http_send(renewal->repo->pool, &request, &renewal->response, call));
    int status = renewal->response.status;
    if (status == 200)
        return CKPT_OK;
    return fail(http_status_is_temporary(status) ? CKPT_ETEMPORARY : CKPT_EACCESS,
                "the Hub answered with status %d", status);
}

static const char *reply_word(const struct renewal *renewal, const char *name)
{
    const char *word = json_string_value(json_object_get(renewal->reply, name));
    return word && *word && !text_has_control(word) && !strchr(word, ' ') ? word : NULL;
}

static int exchange(struct renewal *renewal, const cancel_flag *cancel)
{
    const char *client = secure_getenv("HF_DEVICE_CODE_OAUTH_CLIENT_ID");
    buffer_printf(&renewal->form, "grant_type=refresh_token&client_id=");
    url_encode(&renewal->form, client ? client : CLIENT_ID);
    buffer_printf(&renewal->form, "&refresh_token=");
    url_encode(&renewal->form, renewal->login.refresh_token);
    TRY(buffer_status(&renewal->form));
    TRY(call_with_retries(attempt_exchange, renewal, RENEW_MS, 0, cancel));
    const struct buffer *body = &renewal->response.body;
    renewal->reply = json_loadb(buffer_text(body), body->size, 0, NULL);
    return reply_word(renewal, "access_token") ? CKPT_OK : fail(CKPT_EIO, "the Hub gave no token");
}

/* Changes the three lines of the login, and no other. */
static int rewrite(struct renewal *renewal)
{
    const struct stored_login *login = &renewal->login;
    const char *refresh_token = reply_word(renewal, "refresh_token");
    int64_t life_s = json_integer_value(json_object_get(renewal->reply, "expires_in"));
    struct buffer *out = &renewal->rewritten;
    buffer_printf(out, "%.*shf_token = %s\nrefresh_token = %s\n",
                  (int)(login->start - renewal->text), renewal->text,
                  reply_word(renewal, "access_token"),
                  refresh_token ? refresh_token : login->refresh_token);
    if (life_s > 0 && life_s <= INT32_MAX)
        buffer_printf(out, "expires_at = %" PRId64 "\n", clock_wall_ms() / 1000 + life_s);
    for (const char *line = login->start; line < login->end; line = next_line(line))
        if (!value_of(line, "hf_token") && !value_of(line, "refresh_token") &&
            !value_of(line, "expires_at"))
            buffer_printf(out, "%.*s", (int)(next_line(line) - line), line);
    buffer_printf(out, "%s\n", login->end);
    return buffer_status(out);
}

static int renew_with_lock(struct renewal *renewal, const cancel_flag *cancel)
{
    struct hub_settings *settings = &renewal->repo->settings;
    const char *token_path = settings->token_source;
    /* Another process may have done it meanwhile. */
    if (hub_read_text(renewal->text, FILE_LIMIT, token_path) == 0)
        TRY(hub_settings_keep_token(settings, &renewal->repo->arena, renewal->text, token_path));
    TRY(read_login(renewal));
    if (!expires_within(&renewal->login, RENEW_EARLY_S))
        return CKPT_OK;
    /* Spend no refresh token whose successor could not be kept. */
    TRY(save(token_path, settings->token));
    TRY(save(renewal->path, renewal->text));
    TRY(exchange(renewal, cancel));
    TRY(rewrite(renewal));
    TRY(hub_settings_keep_token(settings, &renewal->repo->arena,
                                reply_word(renewal, "access_token"), token_path));
    TRY(save(renewal->path, buffer_text(&renewal->rewritten)));
    return save(token_path, settings->token);
}

static int renew_if_due(struct renewal *renewal, const cancel_flag *cancel)
{
    struct hub_settings *settings = &renewal->repo->settings;
    const char *slash = strrchr(settings->token_source, '/');
    renewal->path =
        arena_format(renewal->arena, "%.*sstored_tokens",
                     slash ? (int)(slash + 1 - settings->token_source) : 0, settings->token_source);
    const char *lock =
        renewal->path ? arena_format(renewal->arena, "%s.lock", renewal->path) : NULL;
    if (!lock || !(renewal->text = arena_alloc(renewal->arena, FILE_LIMIT, 1)))
        return CKPT_ENOMEM;
    TRY(read_login(renewal));
    bool may_be_replaced = !renewal->login.start && strstr(renewal->text, "refresh_token");
    if (!may_be_replaced && !expires_within(&renewal->login, RENEW_EARLY_S))
        return CKPT_OK;
    int fd = -1;
    int rc = hub_cache_lock_path(&fd, lock, cancel);
    if (rc == CKPT_OK)
        rc = renew_with_lock(renewal, cancel);
    else if (rc != CKPT_ECANCELED)
        rc = fail(rc, "cannot lock %s", lock);
    hub_cache_unlock(fd);
    if (rc == CKPT_OK || rc == CKPT_ENOMEM || rc == CKPT_ECANCELED)
        return rc;
    if (!expires_within(&renewal->login, 0) || reply_word(renewal, "access_token"))
        return CKPT_OK;
    settings->token = settings->token_source = NULL;
    settings->expired_login = arena_strdup(&renewal->repo->arena, ckpt_error_message());
    return settings->expired_login ? CKPT_OK : CKPT_ENOMEM;
}

int hub_login_renew(struct hub_repo *repo, const cancel_flag *cancel)
{
    if (!repo->settings.token || !repo->settings.token_is_in_file)
        return CKPT_OK;
    struct arena arena = {0};
    struct renewal renewal = {.repo = repo, .arena = &arena};
    int rc = renew_if_due(&renewal, cancel);
    json_decref(renewal.reply);
    http_response_free(&renewal.response);
    buffer_free(&renewal.form);
    buffer_free(&renewal.rewritten);
    arena_free(&arena);
    return rc;
}
