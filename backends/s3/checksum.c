/* CRC-32C by SSE 4.2, in the form that S3 takes it. */
#include "backends/s3/checksum.h"

#ifdef __x86_64__
#include <arpa/inet.h>
#include <nmmintrin.h>
#include <openssl/evp.h>
#include <string.h>

__attribute__((target("sse4.2"))) static uint32_t extend(uint32_t start, ckpt_bytes part)
{
    const uint8_t *bytes = part.data;
    uint64_t crc = start, word;
    size_t done = 0;
    for (; part.size - done >= sizeof word; done += sizeof word) {
        memcpy(&word, bytes + done, sizeof word);
        crc = _mm_crc32_u64(crc, word);
    }
    for (; done < part.size; done++)
        crc = _mm_crc32_u8((uint32_t)crc, bytes[done]);
    return (uint32_t)crc;
}

bool checksum_compute(struct checksum *out, const ckpt_bytes *parts, size_t count)
{
    if (!__builtin_cpu_supports("sse4.2"))
        return false;
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < count; i++)
        crc = extend(crc, parts[i]);
    crc = htonl(~crc);
    EVP_EncodeBlock((uint8_t *)out->base64, (const uint8_t *)&crc, sizeof crc);
    return true;
}
#else
bool checksum_compute(struct checksum *out, const ckpt_bytes *parts, size_t count)
{
    (void)out, (void)parts, (void)count;
    return false;
}
#endif
