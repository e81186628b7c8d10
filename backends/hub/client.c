/* Talking to the Hub and its CDN: redirects, the token, rate limits, and what refusals mean.
 *
 * The token goes to the endpoint's own scheme, host and port, and is decided anew for each hop. */
#include "backends/hub/internal.h"

#include "base/text.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum {
    MOST_HOPS = 12, /* redirects, and waits for a rate limit */
    UNREACHABLE_MS = 2000,
    PATIENCE_MS = 75000, /* outlasts two stalls */
    STALL_MS = 30000,
    JSON_LIMIT = 64 << 20
};

/* One request, with the redirects that it leads to. */
struct hub_request {
    struct hub_repo *repo;
    const char *path;  /* of the file that is wanted, or NULL */
    struct buffer url; /* moves with each redirect */
    bool at_hub;       /* whether `url` is the endpoint's */
    bool stay_at_hub;  /* a redirect elsewhere is the answer */
    struct http_request request;
    struct http_response response;
};

static void hub_request_free(struct hub_request *request)
{
    buffer_free(&request->url);
    http_response_free(&request->response);
}

static int set_text(struct buffer *out, const char *text)
{
    out->size = 0;
    buffer_printf(out, "%s", text);
    return buffer_status(out);
}

static bool same_part(CURLU *a, CURLU *b, CURLUPart part)
{
    char *first = NULL, *second = NULL;
    bool same = curl_url_get(a, part, &first, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                curl_url_get(b, part, &second, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                strcasecmp(first, second) == 0;
    curl_free(first);
    curl_free(second);
    return same;
}

static bool same_origin(const char *first, const char *second)
{
    CURLU *a = curl_url(), *b = curl_url();
    bool same = a && b && curl_url_set(a, CURLUPART_URL, first, 0) == CURLUE_OK &&
                curl_url_set(b, CURLUPART_URL, second, 0) == CURLUE_OK &&
                same_part(a, b, CURLUPART_SCHEME) && same_part(a, b, CURLUPART_HOST) &&
                same_part(a, b, CURLUPART_PORT);
    curl_url_cleanup(a);
    curl_url_cleanup(b);
    return same;
}

/* Moves `url` to a target that may be relative to it. */
static int follow(struct buffer *url, const char *target)
{
    bool secure = strncasecmp(buffer_text(url), "https:", 6) == 0;
    CURLU *parsed = curl_url();
    char *joined = NULL, shown[URL_SHOWN_SIZE];
    bool valid = parsed && curl_url_set(parsed, CURLUPART_URL, buffer_text(url), 0) == CURLUE_OK &&
                 curl_url_set(parsed, CURLUPART_URL, target, 0) == CURLUE_OK &&
                 curl_url_get(parsed, CURLUPART_URL, &joined, 0) == CURLUE_OK &&
                 (!secure || text_starts_with(joined, "https:"));
    int rc = valid ? set_text(url, joined)
                   : fail(CKPT_EIO, "the Hub pointed to %s, which is no %sURL",
                          url_shown(shown, target), secure ? "https:// " : "");
    curl_free(joined);
    curl_url_cleanup(parsed);
    return rc;
}

static int64_t longest_silence_ms(const struct hub_repo *repo)
{
    int64_t wanted = repo->settings.stall_ms ? repo->settings.stall_ms : STALL_MS;
    return (int64_t)min_u64((uint64_t)wanted, (uint64_t)repo->timeout_ms / 4 + 1);
}

static int send_once(struct hub_request *hub_request, const ckpt_call *call)
{
    struct hub_repo *repo = hub_request->repo;
    bool with_token = hub_request->at_hub && repo->settings.token;
    char *authorization =
        with_token ? mem_format("Authorization: Bearer %s", repo->settings.token) : NULL;
    if (with_token && !authorization)
        return CKPT_ENOMEM;
    const char *headers[] = {"Accept-Encoding: identity", authorization};
    struct http_request request = hub_request->request;
    request.url = buffer_text(&hub_request->url);
    request.headers = headers;
    request.header_count = with_token ? 2 : 1;
    request.stall_ms = longest_silence_ms(repo);
    int rc = http_send(repo->pool, &request, &hub_request->response, call);
    mem_free(authorization);
    if (hub_request->response.connected)
        repo->reached = true;
    /* A link that has worked may come back. One that never has is probably not there. */
    if (rc == CKPT_ETEMPORARY && !repo->reached &&
        clock_steady_ms() - call->started_ms > UNREACHABLE_MS)
        return fail(CKPT_EIO,
                    "cannot reach the Hub (%s): check the network and HF_ENDPOINT, or set "
                    "HF_HUB_OFFLINE=1 to use the cache",
                    ckpt_error_message());
    return rc;
}

/* The seconds in `RateLimit: "resolvers";r=0;t=55`, if the quota is used up; else 0. */
static uint64_t seconds_until_quota(const struct http_response *response)
{
    const char *text = response->status == 429 ? http_header(response, "RateLimit") : NULL;
    const char *left = text ? strstr(text, "r=") : NULL, *wait = left ? strstr(left, "t=") : NULL;
    return wait && strtoull(left + 2, NULL, 10) == 0 ? strtoull(wait + 2, NULL, 10) : 0;
}

static int wait_for_quota(const struct hub_request *request, uint64_t seconds,
                          const ckpt_call *call)
{
    if (seconds >= (uint64_t)request->repo->timeout_ms / 1000)
        return fail(CKPT_EIO, "the Hub's rate limit is used up: try again in %" PRIu64 " s%s",
                    seconds,
                    request->repo->settings.token ? "" : ", or set HF_TOKEN for a higher one");
    for (int64_t until = clock_steady_ms() + 1000 * (int64_t)seconds; clock_steady_ms() < until;) {
        TRY(ckpt_call_check(call));
        usleep(20 * 1000);
    }
    return CKPT_OK;
}

static int explain_status(const struct hub_request *request, int status)
{
    const char *message = http_header(&request->response, "X-Error-Message");
    const char *token = request->repo->settings.token;
    bool quote = message && !(token && strstr(message, token));
    char shown[URL_SHOWN_SIZE];
    return fail(status, "%s answered with status %d%s%.200s",
                url_shown(shown, buffer_text(&request->url)), request->response.status,
                quote ? ": " : "", quote ? message : "");
}

static bool header_has(const struct hub_request *request, const char *name, const char *words)
{
    const char *value = http_header(&request->response, name);
    return value && strstr(value, words);
}

static int explain_refusal(const struct hub_request *request)
{
    const struct hub_settings *settings = &request->repo->settings;
    const struct hub_address *address = &request->repo->address;
    int status = request->response.status;
    char shown[URL_SHOWN_SIZE];
    if (status == 401 && settings->expired_login)
        return fail(CKPT_EACCESS,
                    "the Hub login has expired, and could not be renewed (%s): run `hf auth login`",
                    settings->expired_login);
    if (status == 401 && settings->token && header_has(request, "X-Error-Message", "expired"))
        return fail(CKPT_EACCESS, "the token in %s has expired: %s", settings->token_source,
                    settings->token_is_in_file ? "try again, or run `hf auth login`"
                                               : "make a new one");
    if (header_has(request, "X-Error-Code", "GatedRepo"))
        return fail(CKPT_EACCESS, "the repository is gated: ask for access at %s/%s, %s%s",
                    url_shown(shown, settings->endpoint), address->web_path,
                    settings->token ? "from the account whose token is in "
                                    : "then set HF_TOKEN or run `hf auth login`",
                    settings->token ? settings->token_source : "");
    if (header_has(request, "X-Error-Code", "RevisionNotFound"))
        return fail(CKPT_ENOTFOUND, "the repository has no branch, tag or commit '%s'",
                    address->revision);
    if (header_has(request, "X-Error-Code", "EntryNotFound") || (status == 404 && request->path))
        return fail(CKPT_ENOTFOUND, "the Hub has no such file or folder");
    if (settings->token && header_has(request, "X-Error-Message", "Invalid credentials"))
        return fail(CKPT_EACCESS, "the Hub refused the token in %s: make a new one",
                    settings->token_source);
    if (status == 401 || status == 404)
        return fail(CKPT_ENOTFOUND, "no such %s repository, or a private one: check the name, %s%s",
                    address->type,
                    settings->token ? "and the rights of the token in "
                                    : "or set HF_TOKEN or run `hf auth login`",
                    settings->token ? settings->token_source : "");
    return explain_status(request, status == 403 ? CKPT_EACCESS : CKPT_EIO);
}

static int conclude(const struct hub_request *request, const ckpt_call *call)
{
    if (request->response.status / 100 == 2)
        return CKPT_OK;
    if (http_status_is_temporary(request->response.status)) {
        TRY(http_wait_as_asked(&request->response, call));
        return explain_status(request, CKPT_ETEMPORARY);
    }
    return request->at_hub ? explain_refusal(request) : explain_status(request, CKPT_EIO);
}

/* CKPT_OK means a 2xx reply, or with `stay_at_hub` that `url` has left the Hub. */
static int send_request(struct hub_request *request, const ckpt_call *call)
{
    for (unsigned hops = 0; hops < MOST_HOPS; hops++) {
        request->at_hub = same_origin(buffer_text(&request->url), request->repo->settings.endpoint);
        if (hops > 0 && request->stay_at_hub && !request->at_hub)
            return CKPT_OK;
        TRY(send_once(request, call));
        const char *target = http_header(&request->response, "Location");
        uint64_t seconds = seconds_until_quota(&request->response);
        if (target && request->response.status / 100 == 3)
            TRY(follow(&request->url, target));
        else if (seconds > 0)
            TRY(wait_for_quota(request, seconds, call));
        else
            return conclude(request, call);
    }
    explain_status(request, CKPT_EIO);
    return fail_within(CKPT_EIO, "gave up after %d requests", MOST_HOPS);
}

/* There is no deadline, since a download takes as long as it needs. Silence is what times out. */
int hub_retry(const struct hub_repo *repo, call_attempt attempt, void *arg,
              const cancel_flag *cancel)
{
    if (repo->settings.offline)
        return fail(CKPT_EIO, "not in the cache at %s, and HF_HUB_OFFLINE is set: unset it",
                    repo->settings.cache);
    uint64_t patience = max_u64(PATIENCE_MS, 2 * (uint64_t)longest_silence_ms(repo));
    return call_with_retries(attempt, arg, 0,
                             (int64_t)min_u64(patience, (uint64_t)repo->timeout_ms), cancel);
}

/* ---- The API ---- */

struct query {
    struct hub_request request;
    const struct buffer *url;
};

static int attempt_query(void *arg, const ckpt_call *call)
{
    struct query *query = arg;
    TRY(set_text(&query->request.url, buffer_text(query->url)));
    return send_request(&query->request, call);
}

/* From `Link: <URL>; rel="next"`, which may list other links too. */
static int find_next_page(struct buffer *url, const struct hub_request *request)
{
    const char *links = http_header(&request->response, "Link");
    const char *relation = links ? strstr(links, "rel=\"next\"") : NULL;
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    if (!start)
        return set_text(url, "");
    TRY(set_text(url, buffer_text(&request->url)));
    char *target = mem_format("%.*s", (int)strcspn(start + 1, ">"), start + 1);
    int rc = target ? follow(url, target) : CKPT_ENOMEM;
    mem_free(target);
    return rc;
}

int hub_get_json(json_t **out, struct hub_repo *repo, struct buffer *url, const cancel_flag *cancel)
{
    *out = NULL;
    TRY(buffer_status(url));
    struct query query = {{.repo = repo, .request.body_limit = JSON_LIMIT}, url};
    int rc = hub_retry(repo, attempt_query, &query, cancel);
    if (rc == CKPT_OK)
        rc = find_next_page(url, &query.request);
    char shown[URL_SHOWN_SIZE];
    const struct buffer *body = &query.request.response.body;
    if (rc == CKPT_OK && !(*out = json_loadb(buffer_text(body), body->size, 0, NULL)))
        rc = fail(CKPT_EIO, "%s did not answer with JSON: check HF_ENDPOINT and any proxy",
                  url_shown(shown, buffer_text(&query.request.url)));
    hub_request_free(&query.request);
    return rc;
}

/* ---- Files ---- */

struct stream {
    struct hub_repo *repo;
    struct listed_file *file;
    uint64_t offset, end;
    http_sink sink;
    void *arg;
};

static int aim_at_hub(struct hub_request *request)
{
    const struct hub_repo *repo = request->repo;
    buffer_printf(&request->url, "%s/%s/resolve/%s/", repo->settings.endpoint,
                  repo->address.web_path, repo->commit);
    url_encode_path(&request->url, request->path);
    return buffer_status(&request->url);
}

static int resolve(struct listed_file *file, struct hub_repo *repo, const ckpt_call *call)
{
    struct hub_request request = {
        .repo = repo, .path = file->file.path, .stay_at_hub = true, .request.method = "HEAD"};
    int rc = aim_at_hub(&request);
    if (rc == CKPT_OK)
        rc = send_request(&request, call);
    if (rc == CKPT_OK && !(file->location = mem_strdup(buffer_text(&request.url))))
        rc = CKPT_ENOMEM;
    hub_request_free(&request);
    return rc;
}

/* The Hub counts each resolve against a quota, so all ranges of a file share one. */
static int aim_at_location(struct hub_request *request, bool *reused, struct listed_file *file,
                           const ckpt_call *call)
{
    pthread_mutex_lock(&file->lock);
    *reused = file->location != NULL;
    int rc = *reused ? CKPT_OK : resolve(file, request->repo, call);
    if (rc == CKPT_OK)
        rc = set_text(&request->url, file->location);
    pthread_mutex_unlock(&file->lock);
    return rc;
}

static void forget_location(struct listed_file *file, const char *expired)
{
    pthread_mutex_lock(&file->lock);
    if (file->location && strcmp(file->location, expired) == 0) {
        mem_free(file->location);
        file->location = NULL;
    }
    pthread_mutex_unlock(&file->lock);
}

static int request_location(struct hub_request *request, struct listed_file *file,
                            const ckpt_call *call)
{
    bool reused;
    TRY(aim_at_location(request, &reused, file, call));
    char *used = mem_strdup(buffer_text(&request->url));
    if (!used)
        return CKPT_ENOMEM;
    int rc = send_request(request, call);
    if (rc == CKPT_EIO && !request->at_hub && request->response.status / 100 == 4) {
        forget_location(file, used);
        rc = reused ? CKPT_ETEMPORARY : rc;
    }
    mem_free(used);
    return rc;
}

static int check_reply(struct stream *stream, const struct http_response *response, uint64_t wanted)
{
    uint64_t size = stream->file->file.size;
    if (response->status / 100 != 2)
        return CKPT_OK;
    if (response->object_size != UINT64_MAX && response->object_size != size)
        return fail(CKPT_EIO,
                    "the server's file has %" PRIu64 " bytes, but the repository lists %" PRIu64,
                    response->object_size, size);
    if (response->status == 200 && wanted < size)
        stream->repo->ignores_ranges = true;
    return CKPT_OK;
}

/* An attempt that brought any bytes counts as a success, so patience runs from the last byte. */
static int attempt_stream(void *arg, const ckpt_call *call)
{
    struct stream *stream = arg;
    uint64_t wanted = stream->end - stream->offset;
    struct hub_request request = {.repo = stream->repo,
                                  .path = stream->file->file.path,
                                  .request = {.range_offset = stream->offset,
                                              .range_size = wanted,
                                              .sink = stream->sink,
                                              .sink_arg = stream->arg}};
    bool small = stream->file->file.size <= SMALL_FILE_BYTES;
    int rc = small ? aim_at_hub(&request) : request_location(&request, stream->file, call);
    if (small && rc == CKPT_OK)
        rc = send_request(&request, call);
    uint64_t got = request.response.status / 100 == 2 ? request.response.delivered : 0;
    if (check_reply(stream, &request.response, wanted) != CKPT_OK)
        rc = CKPT_EIO;
    hub_request_free(&request);
    stream->offset += got;
    if (rc == CKPT_OK && got == 0)
        return fail(CKPT_ETEMPORARY, "the reply was cut short");
    if (rc == CKPT_ETEMPORARY && got > 0)
        return CKPT_OK;
    /* The file is in the listing, so its absence is a failure to serve it. */
    return rc == CKPT_ENOTFOUND ? CKPT_EIO : rc;
}

int hub_stream(struct hub_repo *repo, struct listed_file *file, uint64_t offset, uint64_t size,
               http_sink sink, void *arg, const cancel_flag *cancel)
{
    struct stream stream = {repo, file, offset, offset + size, sink, arg};
    while (stream.offset < stream.end)
        TRY(hub_retry(repo, attempt_stream, &stream, cancel));
    return CKPT_OK;
}
