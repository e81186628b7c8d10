/* Which backend serves which addresses. */
#ifndef BACKENDS_REGISTRY_H
#define BACKENDS_REGISTRY_H

#include <chunkpoint/backend.h>

struct backend {
    ckpt_backend_ops ops;
    void *arg;
};

/* Copies out the backend for an address, so it outlasts being unregistered. */
int registry_resolve(struct backend *out, const char *address);

#endif
