/* HTTP requests over kept connections, for the backends that live on a network.
 *
 * One call is one exchange: nothing is retried and no redirect is followed, since only the caller
 * knows what must be signed again and which headers another host may see. A message never quotes a
 * header, or a URL's password or query. All functions are thread-safe. */
#ifndef BACKENDS_HTTP_HTTP_H
#define BACKENDS_HTTP_HTTP_H

#include "backends/http/url.h"
#include "base/buffer.h"

#include <chunkpoint/backend.h>

struct http_pool;

/* `ca_bundle` is a PEM file to trust instead of the system's certificates, or NULL. */
int http_pool_open(struct http_pool **out, const char *ca_bundle);

/* In a forked child, sending gives CKPT_EFORKED and closing leaves the parent's sockets alone. */
void http_pool_close(struct http_pool *pool);

/* Takes the next bytes of a body. Anything but CKPT_OK ends the request with that status. */
typedef int (*http_sink)(void *arg, const void *bytes, size_t size);

struct http_request {
    const char *method;         /* NULL is GET */
    const char *url;            /* http:// or https://, encoded already; it is sent as it is */
    const char *const *headers; /* "Name: value" */
    size_t header_count;
    const ckpt_bytes *parts; /* the body of a PUT or POST */
    size_t part_count;

    /* If `range_size` is not 0, asks for that many bytes at `range_offset` (UINT64_MAX: the rest).
     * After a 2xx reply exactly that range has been delivered, or as much of it as the object has,
     * even by a server that ignores Range. A range that starts past the end gives status 416. */
    uint64_t range_offset, range_size;

    /* A 2xx body goes to `memory`, which holds `range_size` bytes; else to `sink`; else, like the
     * body of any other reply, to the response. */
    void *memory;
    http_sink sink;
    void *sink_arg;
    size_t body_limit; /* of a 2xx body kept in the response; 0 is 16 MiB; more is CKPT_ELIMIT */

    int64_t stall_ms; /* the longest silence; 0 is 30 s, or a quarter of a shorter deadline */
    bool no_proxy;    /* ignore http_proxy and the like */
};

/* Zero is empty. One may be used for many requests, and is freed once. */
struct http_response {
    int status;
    struct buffer body;    /* followed by a terminator; an error's body is cut at 64 KiB */
    struct buffer headers; /* read with http_header */
    uint64_t delivered;    /* bytes given to `memory`, `sink` or `body`, also after a failure */
    uint64_t object_size;  /* the whole object's, by a 2xx reply's headers, else UINT64_MAX */
    bool connected;        /* false after a failure: the server cannot have seen the request */
};

/* CKPT_OK means that a whole reply came, whatever its status. Failing to connect, and a cut or
 * stalled exchange, are CKPT_ETEMPORARY; an untrusted certificate is CKPT_EACCESS. `call`, which
 * may be NULL, gives the deadline and the cancel flag. */
int http_send(struct http_pool *pool, const struct http_request *request,
              struct http_response *response, const ckpt_call *call);

/* The value of a header, whose name matches in any case, or NULL. A sink may call it. */
const char *http_header(const struct http_response *response, const char *name);

/* Whether a status says to try again: 408, 429, 500, 502, 503 or 504. */
bool http_status_is_temporary(int status);

/* Sleeps as long as the reply's Retry-After asks, but at most a minute, and not to the deadline. */
int http_wait_as_asked(const struct http_response *response, const ckpt_call *call);

void http_response_free(struct http_response *response);

#endif
