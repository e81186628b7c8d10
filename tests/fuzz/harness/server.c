#include "tests/fuzz/harness/server.h"

#include <curl/curl.h>
#include <sched.h>
#include <stdarg.h>
#include <unistd.h>

CURLcode __wrap_curl_easy_setopt(CURL *easy, CURLoption option, ...);
CURLMcode __wrap_curl_multi_perform(CURLM *multi, int *running);
CURLMsg *__wrap_curl_multi_info_read(CURLM *multi, int *queued);
int __wrap_usleep(useconds_t microseconds);

static struct {
    ckpt_bytes replies;
    server_watcher watch;
    cancel_flag cancel;

    const char *url;
    const struct curl_slist *headers;
    curl_write_callback on_header, on_body;
    void *arg;
    CURLMsg done;
} server;

const cancel_flag *server_script(ckpt_bytes replies, server_watcher watch)
{
    server.replies = replies;
    server.watch = watch;
    server.cancel = false;
    return &server.cancel;
}

int __wrap_usleep(useconds_t microseconds)
{
    (void)microseconds;
    server.cancel = true;
    return sched_yield();
}

CURLcode __wrap_curl_easy_setopt(CURL *easy, CURLoption option, ...)
{
    (void)easy;
    va_list args;
    va_start(args, option);
    if (option == CURLOPT_URL)
        server.url = va_arg(args, const char *);
    if (option == CURLOPT_HTTPHEADER)
        server.headers = va_arg(args, const struct curl_slist *);
    if (option == CURLOPT_HEADERFUNCTION)
        server.on_header = va_arg(args, curl_write_callback);
    if (option == CURLOPT_WRITEFUNCTION)
        server.on_body = va_arg(args, curl_write_callback);
    if (option == CURLOPT_WRITEDATA)
        server.arg = va_arg(args, void *);
    va_end(args);
    return CURLE_OK;
}

/* Hands over the first `size` bytes, and says whether they were taken. */
static bool give(curl_write_callback take, ckpt_bytes *rest, size_t size)
{
    char *copy = fuzz_copy((ckpt_bytes){rest->data, size});
    bool taken = take(copy, 1, size, server.arg) == size;
    mem_free(copy);
    *rest = (ckpt_bytes){(const char *)rest->data + size, rest->size - size};
    return taken;
}

static CURLcode answer(ckpt_bytes reply)
{
    for (bool blank = false; !blank;) {
        const char *line = reply.data, *end = memchr(line, '\n', reply.size);
        if (!end)
            return CURLE_RECV_ERROR;
        blank = *line == '\r' || *line == '\n';
        if (!give(server.on_header, &reply, (size_t)(end - line) + 1))
            return CURLE_WRITE_ERROR;
    }
    while (reply.size > 0)
        if (!give(server.on_body, &reply, min_u64(reply.size, reply.size / 2 + 4)))
            return CURLE_WRITE_ERROR;
    return CURLE_OK;
}

CURLMcode __wrap_curl_multi_perform(CURLM *multi, int *running)
{
    (void)multi;
    const char *authorization = "";
    for (const struct curl_slist *each = server.headers; each; each = each->next)
        if (strncasecmp(each->data, "Authorization:", strlen("Authorization:")) == 0)
            authorization = each->data;
    server.watch(server.url, authorization);
    if (!server.replies.data)
        server.cancel = true;
    server.done.data.result = answer(fuzz_field(&server.replies));
    *running = 0;
    return CURLM_OK;
}

CURLMsg *__wrap_curl_multi_info_read(CURLM *multi, int *queued)
{
    (void)multi;
    *queued = 0;
    return &server.done;
}
