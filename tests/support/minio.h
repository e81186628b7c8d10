/* The S3 server that tools/with-minio starts. */
#ifndef TESTS_SUPPORT_MINIO_H
#define TESTS_SUPPORT_MINIO_H

/* Forgets the AWS settings that the test inherited, and turns instance metadata off. */
void minio_forget_aws(void);

/* The s3:// address of a store that does not exist yet, with the environment set to reach it.
 * Skips the test if there is no server. */
const char *minio_address(void);

#endif
