/* The backend for s3://BUCKET/PREFIX, on AWS or any server that speaks its protocol. */
#ifndef BACKENDS_S3_S3_H
#define BACKENDS_S3_S3_H

#include <chunkpoint/backend.h>

extern const ckpt_backend_ops s3_ops;

#endif
