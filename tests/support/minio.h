/* The S3 servers that tools/with-minio and tools/with-seaweedfs start. */
#ifndef TESTS_SUPPORT_MINIO_H
#define TESTS_SUPPORT_MINIO_H

/* Forgets the AWS settings that the test inherited, and turns instance metadata off. */
void minio_forget_aws(void);

/* The s3:// address of a store that does not exist yet, with the environment set to reach it.
 * Skips the test if there is no server. */
const char *minio_address(void);
const char *seaweedfs_address(void);

#endif
