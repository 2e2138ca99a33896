#include "util/base64.h"

#include <sodium.h>
#include <string.h>

#include "util/text.h"

const char *base64_encode(const void *bytes, size_t size) {
    size_t room = sodium_base64_encoded_len(size, sodium_base64_VARIANT_ORIGINAL);
    return sodium_bin2base64(cli_keep(cli_allocate(room, 1)), room, bytes, size,
                             sodium_base64_VARIANT_ORIGINAL);
}

const char *base64_decode(const char *text, size_t *size) {
    size_t length = strlen(text);
    uint8_t *bytes = cli_keep(cli_allocate(length + 1, 1));
    return sodium_base642bin(bytes, length, text, length, NULL, size, NULL,
                             sodium_base64_VARIANT_ORIGINAL) == 0
               ? (char *)bytes
               : NULL;
}
