/* HTTP exchanges with a loopback server that sends replies from a script. */
#include "backends/http/http.h"

#include "backends/call.h"
#include "tests/support/scratch.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#define OK(length) "HTTP/1.1 200 OK\r\nContent-Length: " #length "\r\n\r\n"
#define PARTIAL(range, length) \
    "HTTP/1.1 206 Part\r\nContent-Range: bytes " range "\r\nContent-Length: " #length "\r\n\r\n"

static const char hang_up[] = "hang up";

static struct {
    int listener;
    pthread_t thread;
    const char *const *script; /* a reply for each request, or hang_up after one */
    const char *url;
    atomic_int connections;
} server;

static struct http_pool *pool;
static struct http_response reply;

static bool hear(int peer)
{
    char text[4096] = "";
    for (size_t size = 0; !strstr(text, "\r\n\r\n"); size++)
        if (size + 1 == sizeof text || read(peer, text + size, 1) != 1)
            return false;
    return true;
}

static void *serve(void *arg)
{
    const char *const *next = server.script;
    for (int peer; (peer = accept(server.listener, NULL, NULL)) >= 0; close(peer)) {
        server.connections++;
        while (hear(peer) && *next) {
            send(peer, *next, strlen(*next), MSG_NOSIGNAL);
            if (*++next == hang_up && next++)
                break;
        }
    }
    return arg;
}

static void start(const char *const *script)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    server.listener = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert_eq(bind(server.listener, (struct sockaddr *)&address, size), 0);
    cr_assert_eq(getsockname(server.listener, (struct sockaddr *)&address, &size), 0);
    cr_assert_eq(listen(server.listener, 4), 0);
    server.url = scratch_format("http://me:hunter2@127.0.0.1:%d/a/../b?signature=hunter2",
                                ntohs(address.sin_port));
    server.script = script;
    expect_ok(thread_start(&server.thread, serve, NULL));
    expect_ok(http_pool_open(&pool, NULL));
}

static void stop(void)
{
    http_pool_close(pool);
    http_response_free(&reply);
    shutdown(server.listener, SHUT_RDWR);
    pthread_join(server.thread, NULL);
    close(server.listener);
}

#define SERVING(name, ...)                                       \
    static void start_##name(void)                               \
    {                                                            \
        static const char *const script[] = {__VA_ARGS__, NULL}; \
        start(script);                                           \
    }                                                            \
    Test(http, name, .init = start_##name, .fini = stop)

static int ask(struct http_request request, const ckpt_call *call)
{
    request.url = request.url ? request.url : server.url;
    request.no_proxy = true;
    int rc = http_send(pool, &request, &reply, call);
    cr_assert(rc == CKPT_OK || !strstr(ckpt_error_message(), "hunter2"));
    return rc;
}

static int ask_range(char out[8], uint64_t offset, size_t size)
{
    memset(out, 0, 8);
    return ask((struct http_request){.range_offset = offset, .range_size = size, .memory = out},
               NULL);
}

SERVING(a_connection_is_kept_and_a_redirect_is_not_followed, OK(2) "hi",
        "HTTP/1.1 302 Found\r\nLOCATION:  /next \r\nContent-Length: 0\r\n\r\n")
{
    expect_ok(ask((struct http_request){0}, NULL));
    cr_assert_str_eq(buffer_text(&reply.body), "hi");
    expect_ok(ask((struct http_request){0}, NULL));
    cr_assert_eq(reply.status, 302);
    cr_assert_str_eq(http_header(&reply, "Location"), "/next");
    cr_assert_null(http_header(&reply, "ETag"));
    cr_assert_eq(server.connections, 1);
}

SERVING(a_range_is_exact_whatever_the_server_does, PARTIAL("2-4/6", 3) "cde", OK(6) "abcdef",
        PARTIAL("4-5/6", 2) "ef", PARTIAL("0-2/6", 3) "abc", PARTIAL("2-3/6", 2) "cd",
        "HTTP/1.1 404 Gone\r\nContent-Length: 9\r\n\r\nnot there")
{
    char got[8];
    for (int i = 0; i < 2; i++) {
        expect_ok(ask_range(got, 2, 3));
        cr_assert_str_eq(got, "cde");
        cr_assert_eq(reply.object_size, 6);
    }
    expect_ok(ask_range(got, 4, 7));
    cr_assert_eq(reply.delivered, 2);
    expect_error(ask_range(got, 2, 3), CKPT_ETEMPORARY, "another range");
    expect_error(ask_range(got, 2, 3), CKPT_ETEMPORARY, "another range");
    expect_ok(ask_range(got, 2, 3));
    cr_assert_str_eq(got, "");
    cr_assert_str_eq(buffer_text(&reply.body), "not there");
}

SERVING(a_cut_or_stalled_body_may_pass, OK(9) "abc", hang_up, OK(9) "abc")
{
    expect_error(ask((struct http_request){0}, NULL), CKPT_ETEMPORARY, "GET http://127.0.0.1:");
    cr_assert(reply.connected && reply.delivered == 3);
    expect_error(ask((struct http_request){.stall_ms = 200}, NULL), CKPT_ETEMPORARY,
                 "silent for 0.2 s");
}

static int cancel_now(void *arg, const void *bytes, size_t size)
{
    (void)bytes, (void)size;
    atomic_store((cancel_flag *)arg, true);
    return CKPT_OK;
}

SERVING(a_wait_ends_at_a_cancel_or_the_deadline, OK(9) "abc", OK(9) "abc")
{
    cancel_flag cancel = false;
    ckpt_call call = {.started_ms = clock_steady_ms(), .timeout_ms = 600000, .cancel = &cancel};
    expect_error(ask((struct http_request){.sink = cancel_now, .sink_arg = &cancel}, &call),
                 CKPT_ECANCELED, "canceled");
    call = (ckpt_call){.started_ms = clock_steady_ms(), .timeout_ms = 200, .cancel = NULL};
    expect_error(ask((struct http_request){.stall_ms = 600000}, &call), CKPT_ETIMEDOUT, "0.2 s");
}

SERVING(a_server_that_hangs_up_on_an_upload_raises_no_signal, "", hang_up)
{
    struct pages body = {0};
    expect_ok(pages_reserve(&body, 32 * MIB));
    struct http_request put = {
        .method = "PUT", .parts = &(ckpt_bytes){body.data, body.size}, .part_count = 1};
    expect_error(ask(put, NULL), CKPT_ETEMPORARY, "PUT");
    cr_assert(reply.connected);
    pages_free(&body);
}

SERVING(bad_requests_and_long_replies_are_refused, OK(9) "123456789")
{
    const char *header = "Token: hunter2\r\nHost: other";
    expect_error(ask((struct http_request){.headers = &header, .header_count = 1}, NULL),
                 CKPT_EINVAL, "line break");
    expect_error(ask((struct http_request){.url = "file:///dev/null"}, NULL), CKPT_EINVAL,
                 "https://");
    cr_assert_not(reply.connected);
    expect_error(ask((struct http_request){.body_limit = 8}, NULL), CKPT_ELIMIT, "8 bytes");
}

Test(http, percent_encoding_goes_both_ways)
{
    struct buffer text = {0};
    url_encode_path(&text, "a b/+%é~");
    url_encode(&text, "/");
    cr_assert_str_eq(buffer_text(&text), "a%20b/%2B%25%C3%A9~%2F");
    cr_assert(url_decode((char *)text.data, true));
    cr_assert_str_eq(buffer_text(&text), "a b/+%é~/");
    cr_assert_not(url_decode((char[]){"%4"}, false) || url_decode((char[]){"%00"}, false));
    buffer_free(&text);
}
