/* One exchange on a borrowed handle: feeding the body, routing the reply, and naming failures. */
#include "backends/http/http.h"

#include "backends/call.h"
#include "backends/http/pool.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum {
    POLL_MS = 20, /* how soon a cancel is noticed */
    CONNECT_MS = 8000,
    STALL_MS = 30000,
    LONGEST_WAIT_S = 60,
    HEADERS_LIMIT = 256 * 1024,
    ERROR_BODY_LIMIT = 64 * 1024
};

struct exchange {
    const struct http_pool *pool;
    const struct http_request *request;
    struct http_response *response;
    struct curl_slist *headers;
    size_t part, part_offset; /* how far the body has been sent */
    uint64_t skip;            /* what precedes the range, from a server that ignored it */
    uint64_t promised;        /* the size of the range that a 206 announced */
    bool has_enough;          /* we hung up on the rest of the body */
    int64_t active_ms;        /* when a byte last moved */
    struct failure stopped;   /* by one of our callbacks */
    char detail[CURL_ERROR_SIZE];
};

static bool succeeded(const struct http_response *response)
{
    return response->status / 100 == 2;
}

const char *http_header(const struct http_response *response, const char *name)
{
    const char *at = (const char *)response->headers.data;
    for (size_t done = 0; done < response->headers.size;) {
        const char *value = at + done + strlen(at + done) + 1;
        if (strcasecmp(at + done, name) == 0)
            return value;
        done = (size_t)(value - at) + strlen(value) + 1;
    }
    return NULL;
}

/* Reads a number and then `after`. Gives what follows, or NULL. */
static const char *read_number(const char *text, uint64_t *number, char after)
{
    if (!text || *text < '0' || *text > '9')
        return NULL;
    char *end;
    *number = strtoull(text, &end, 10);
    return *end == after ? end + 1 : NULL;
}

/* A range is shorter than what was asked for only where the object ends. */
static int check_content_range(struct exchange *exchange)
{
    const struct http_request *request = exchange->request;
    const char *text = http_header(exchange->response, "Content-Range");
    uint64_t first = 0, last = 0, total = UINT64_MAX;
    text = text && text_starts_with(text, "bytes ") ? text + 6 : NULL;
    text = read_number(read_number(text, &first, '-'), &last, '/');
    if (read_number(text, &total, 0))
        exchange->response->object_size = total;
    exchange->promised = min_u64(last - first + 1, request->range_size);
    bool whole =
        exchange->promised == request->range_size || total == UINT64_MAX || last + 1 == total;
    if (text && first == request->range_offset && last >= first && whole)
        return CKPT_OK;
    return fail(CKPT_ETEMPORARY, "the server sent another range than the one asked for");
}

static int begin_body(struct exchange *exchange)
{
    if (!succeeded(exchange->response))
        return CKPT_OK;
    if (exchange->response->status == 206)
        return check_content_range(exchange);
    uint64_t length;
    if (read_number(http_header(exchange->response, "Content-Length"), &length, 0))
        exchange->response->object_size = length;
    exchange->skip = exchange->request->range_size ? exchange->request->range_offset : 0;
    return CKPT_OK;
}

static int take_header(struct exchange *exchange, const char *line, size_t size)
{
    struct buffer *headers = &exchange->response->headers;
    while (size > 0 && strchr(" \t\r\n", line[size - 1]))
        size--;
    if (size == 0)
        return begin_body(exchange);
    const char *colon = memchr(line, ':', size), *end = line + size;
    if (size >= 12 && memcmp(line, "HTTP/1.", 7) == 0) {
        exchange->response->status =
            (int)strtol((char[]){line[9], line[10], line[11], 0}, NULL, 10);
        headers->size = 0;
    } else if (colon && !memchr(line, 0, size)) {
        const char *value = colon + 1;
        while (value < end && (*value == ' ' || *value == '\t'))
            value++;
        buffer_put(headers, line, (size_t)(colon - line));
        buffer_put(headers, "", 1);
        buffer_put(headers, value, (size_t)(end - value));
        buffer_put(headers, "", 1);
    }
    if (headers->failed)
        headers->size = 0;
    if (headers->size > HEADERS_LIMIT)
        return fail(CKPT_ELIMIT, "the reply's headers are longer than %d bytes", HEADERS_LIMIT);
    return buffer_status(headers);
}

static size_t on_header(char *line, size_t one, size_t size, void *arg)
{
    (void)one;
    struct exchange *exchange = arg;
    exchange->active_ms = clock_steady_ms();
    return failure_keep(&exchange->stopped, take_header(exchange, line, size)) == CKPT_OK ? size
                                                                                          : 0;
}

static int keep_body(struct buffer *body, const char *bytes, size_t size)
{
    buffer_put(body, bytes, size);
    buffer_printf(body, "%s", ""); /* for the terminator */
    return buffer_status(body);
}

static int deliver(struct exchange *exchange, const char *bytes, size_t size)
{
    const struct http_request *request = exchange->request;
    struct http_response *response = exchange->response;
    size_t limit = request->body_limit ? request->body_limit : 16 * MIB;
    if (request->memory)
        memcpy((char *)request->memory + response->delivered, bytes, size);
    else if (request->sink)
        TRY(request->sink(request->sink_arg, bytes, size));
    else if (size > limit - response->body.size)
        return fail(CKPT_ELIMIT, "the reply is longer than %zu bytes", limit);
    else
        TRY(keep_body(&response->body, bytes, size));
    response->delivered += size;
    return CKPT_OK;
}

static int take_body(struct exchange *exchange, const char *bytes, size_t size)
{
    struct http_response *response = exchange->response;
    if (!succeeded(response)) {
        size_t room = ERROR_BODY_LIMIT - response->body.size;
        exchange->has_enough = size > room;
        return keep_body(&response->body, bytes, min_u64(size, room));
    }
    size_t skipped = min_u64(exchange->skip, size);
    exchange->skip -= skipped;
    size -= skipped;
    if (exchange->request->range_size || exchange->request->memory) {
        uint64_t room = exchange->request->range_size - response->delivered;
        exchange->has_enough = size > room;
        size = min_u64(size, room);
    }
    return size ? deliver(exchange, bytes + skipped, size) : CKPT_OK;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *arg)
{
    (void)one;
    struct exchange *exchange = arg;
    int rc = failure_keep(&exchange->stopped, take_body(exchange, bytes, size));
    exchange->active_ms = clock_steady_ms();
    return rc == CKPT_OK && !exchange->has_enough ? size : 0;
}

static size_t on_send(char *out, size_t one, size_t room, void *arg)
{
    (void)one;
    struct exchange *exchange = arg;
    size_t done = 0;
    exchange->active_ms = clock_steady_ms();
    while (done < room && exchange->part < exchange->request->part_count) {
        const ckpt_bytes *part = &exchange->request->parts[exchange->part];
        size_t size = min_u64(room - done, part->size - exchange->part_offset);
        if (size)
            memcpy(out + done, (const char *)part->data + exchange->part_offset, size);
        done += size;
        exchange->part_offset += size;
        if (exchange->part_offset == part->size)
            exchange->part++, exchange->part_offset = 0;
    }
    return done;
}

/* libcurl starts again by itself when a kept connection turns out to be dead. */
static int on_rewind(void *arg, curl_off_t offset, int origin)
{
    struct exchange *exchange = arg;
    exchange->part = exchange->part_offset = 0;
    return offset == 0 && origin == SEEK_SET ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_FAIL;
}

static void note_connected(struct exchange *exchange)
{
    exchange->response->connected = true;
    exchange->active_ms = clock_steady_ms();
}

#if CURL_AT_LEAST_VERSION(7, 80, 0)
static int on_connected(void *arg, char *remote, char *local, int remote_port, int local_port)
{
    (void)remote, (void)local, (void)remote_port, (void)local_port;
    note_connected(arg);
    return CURL_PREREQFUNC_OK;
}

static void watch_connection(struct exchange *exchange, CURL *easy)
{
    curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, on_connected);
    curl_easy_setopt(easy, CURLOPT_PREREQDATA, exchange);
}
#else
/* The trace shows a request's headers once they are sent, and a proxy's CONNECT before them. */
static int on_trace(CURL *easy, curl_infotype type, char *text, size_t size, void *arg)
{
    (void)easy;
    if (type == CURLINFO_HEADER_OUT && (size < 8 || memcmp(text, "CONNECT ", 8) != 0))
        note_connected(arg);
    return 0;
}

static void watch_connection(struct exchange *exchange, CURL *easy)
{
    curl_easy_setopt(easy, CURLOPT_DEBUGFUNCTION, on_trace);
    curl_easy_setopt(easy, CURLOPT_DEBUGDATA, exchange);
    curl_easy_setopt(easy, CURLOPT_VERBOSE, 1L);
}
#endif

static int add_header(struct exchange *exchange, const char *header)
{
    if (strpbrk(header, "\r\n"))
        return fail(CKPT_EINVAL, "the value of the header %.*s holds a line break",
                    (int)strcspn(header, ":"), header);
    struct curl_slist *longer = curl_slist_append(exchange->headers, header);
    if (!longer)
        return fail(CKPT_ENOMEM, "libcurl is out of memory");
    exchange->headers = longer;
    return CKPT_OK;
}

static int build_headers(struct exchange *exchange)
{
    const struct http_request *request = exchange->request;
    for (size_t i = 0; i < request->header_count; i++)
        TRY(add_header(exchange, request->headers[i]));
    if (request->range_size) {
        char range[64];
        int size =
            snprintf(range, sizeof range, "Range: bytes=%" PRIu64 "-", request->range_offset);
        if (request->range_offset < INT64_MAX &&
            request->range_size < INT64_MAX - request->range_offset)
            snprintf(range + size, sizeof range - (size_t)size, "%" PRIu64,
                     request->range_offset + request->range_size - 1);
        TRY(add_header(exchange, range));
    }
    return add_header(exchange, "Expect:"); /* waiting for "100 Continue" would cost a round trip */
}

static int prepare(struct exchange *exchange, CURL *easy, const char *method)
{
    const struct http_request *request = exchange->request;
    if (strncasecmp(request->url, "http://", 7) != 0 &&
        strncasecmp(request->url, "https://", 8) != 0)
        return fail(CKPT_EINVAL, "the URL must start with http:// or https://");
    TRY(build_headers(exchange));
    if (curl_easy_setopt(easy, CURLOPT_URL, request->url) != CURLE_OK ||
        curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, method) != CURLE_OK ||
        (request->no_proxy && curl_easy_setopt(easy, CURLOPT_PROXY, "") != CURLE_OK))
        return fail(CKPT_ENOMEM, "libcurl is out of memory");
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, exchange->headers);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, exchange->detail);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, (long)CONNECT_MS);
    watch_connection(exchange, easy);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, exchange);
    if (strcmp(method, "HEAD") == 0)
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    if (strcmp(method, "PUT") == 0 || strcmp(method, "POST") == 0) {
        curl_off_t size = 0;
        for (size_t i = 0; i < request->part_count; i++)
            size += (curl_off_t)request->parts[i].size;
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, size);
        curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_send);
        curl_easy_setopt(easy, CURLOPT_READDATA, exchange);
        curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, on_rewind);
        curl_easy_setopt(easy, CURLOPT_SEEKDATA, exchange);
    }
    return CKPT_OK;
}

static int explain(const struct exchange *exchange, CURLcode code)
{
    const char *cause = *exchange->detail ? exchange->detail : curl_easy_strerror(code);
    switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
        return fail(CKPT_EACCESS, "the server's certificate is not trusted: %s", cause);
    case CURLE_SSL_CACERT_BADFILE:
        if (!http_pool_has_certificates(exchange->pool))
            return fail(CKPT_EINVAL, "this system has no certificates to check the server's "
                                     "against: install its package ca-certificates");
        return fail(CKPT_EINVAL, "the CA bundle is not a PEM file of certificates: %s", cause);
    case CURLE_URL_MALFORMAT:
        return fail(CKPT_EINVAL, "the URL is malformed");
    case CURLE_OUT_OF_MEMORY:
        return fail(CKPT_ENOMEM, "libcurl is out of memory");
    default:
        return fail(CKPT_ETEMPORARY, "%s", cause);
    }
}

static int conclude(const struct exchange *exchange, CURLcode code)
{
    TRY(failure_raise(&exchange->stopped));
    if (code != CURLE_OK && !exchange->has_enough)
        return explain(exchange, code);
    if (exchange->response->delivered < exchange->promised)
        return fail(CKPT_ETEMPORARY, "the reply ended after %" PRIu64 " of %" PRIu64 " bytes",
                    exchange->response->delivered, exchange->promised);
    return CKPT_OK;
}

/* A stall must be noticed while there is still time to try again. */
static int64_t longest_silence_ms(const struct http_request *request, const ckpt_call *call)
{
    if (request->stall_ms > 0)
        return request->stall_ms;
    return call && call->timeout_ms / 4 < STALL_MS ? call->timeout_ms / 4 : STALL_MS;
}

static int drive(struct exchange *exchange, CURLM *multi, const ckpt_call *call)
{
    int64_t stall_ms = longest_silence_ms(exchange->request, call);
    exchange->active_ms = clock_steady_ms();
    for (;;) {
        int running = 0, queued;
        CURLMcode code = curl_multi_perform(multi, &running);
        const CURLMsg *done = running ? NULL : curl_multi_info_read(multi, &queued);
        if (done)
            return conclude(exchange, done->data.result);
        TRY(ckpt_call_check(call));
        if (clock_steady_ms() - exchange->active_ms > stall_ms)
            return fail(CKPT_ETEMPORARY, "the server was silent for %g s", (double)stall_ms / 1000);
        if (code == CURLM_OK)
            code = curl_multi_poll(multi, NULL, 0, POLL_MS, NULL);
        if (code != CURLM_OK)
            return fail(CKPT_ETEMPORARY, "libcurl failed: %s", curl_multi_strerror(code));
    }
}

static int perform(struct exchange *exchange, const struct http_handle *handle,
                   const ckpt_call *call)
{
    if (curl_multi_add_handle(handle->multi, handle->easy) != CURLM_OK)
        return fail(CKPT_ENOMEM, "libcurl is out of memory");
    struct pipe_guard guard;
    pipe_guard_enter(&guard);
    int rc = drive(exchange, handle->multi, call);
    curl_multi_remove_handle(handle->multi, handle->easy);
    pipe_guard_leave(&guard);
    return rc;
}

int http_send(struct http_pool *pool, const struct http_request *request,
              struct http_response *response, const ckpt_call *call)
{
    http_response_free(response);
    response->object_size = UINT64_MAX;
    TRY(ckpt_call_check(call));
    struct http_handle *handle;
    TRY(http_handle_take(&handle, pool));

    const char *method = request->method ? request->method : "GET";
    struct exchange exchange = {.pool = pool, .request = request, .response = response};
    int rc = prepare(&exchange, handle->easy, method);
    if (rc == CKPT_OK)
        rc = perform(&exchange, handle, call);
    curl_easy_reset(handle->easy); /* it points into this frame */
    curl_slist_free_all(exchange.headers);
    http_handle_return(pool, handle);

    char shown[URL_SHOWN_SIZE];
    return rc == CKPT_OK ? rc : fail_within(rc, "%s %s", method, url_shown(shown, request->url));
}

bool http_status_is_temporary(int status)
{
    return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

int http_wait_as_asked(const struct http_response *response, const ckpt_call *call)
{
    const char *text = http_header(response, "Retry-After");
    if (!text)
        return CKPT_OK;
    uint64_t seconds = 0;
    if (!read_number(text, &seconds, 0)) {
        int64_t left = curl_getdate(text, NULL) - clock_wall_ms() / 1000;
        seconds = left > 0 ? (uint64_t)left : 0;
    }
    uint64_t wait_ms = min_u64(min_u64(seconds, LONGEST_WAIT_S) * 1000,
                               (uint64_t)ckpt_call_remaining_ms(call) / 2);
    for (int64_t until = clock_steady_ms() + (int64_t)wait_ms; clock_steady_ms() < until;) {
        TRY(ckpt_call_check(call));
        usleep(POLL_MS * 1000);
    }
    return CKPT_OK;
}

void http_response_free(struct http_response *response)
{
    buffer_free(&response->body);
    buffer_free(&response->headers);
    *response = (struct http_response){0};
}
