/* Encoding, queues and text stay inside the memory that they are given. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/queue.h"
#include "support/test.h"

static void integers_are_little_endian_and_unpadded(void **state) {
    (void)state;
    uint8_t bytes[15];
    struct writer writer = writer_on(bytes, sizeof bytes);
    put_u8(&writer, 0x01);
    put_u16(&writer, 0x0302);
    put_u32(&writer, 0x07060504);
    put_u64(&writer, 0x0f0e0d0c0b0a0908);
    assert_false(writer.failed);
    for (size_t i = 0; i < sizeof bytes; i++)
        assert_int_equal(bytes[i], i + 1);
    struct reader reader = reader_on(bytes, sizeof bytes);
    assert_int_equal(get_u8(&reader), 0x01);
    assert_int_equal(get_u16(&reader), 0x0302);
    assert_int_equal(get_u32(&reader), 0x07060504);
    assert_int_equal(get_u64(&reader), 0x0f0e0d0c0b0a0908);
    assert_false(reader.failed || reader.left);
}

static void a_writer_fails_for_good_and_writes_nothing_past_its_end(void **state) {
    (void)state;
    uint8_t bytes[8] = {0};
    struct writer writer = writer_on(bytes, 3);
    put_u32(&writer, UINT32_MAX);
    assert_true(writer.failed);
    put_text(&writer, "");
    put_blob(&writer, "abc", 3);
    assert_true(writer.failed);
    assert_memory_equal(bytes, (uint8_t[8]){0}, sizeof bytes);
}

static void a_reader_fails_for_good_and_then_yields_zeros(void **state) {
    (void)state;
    char text[4] = "abc";
    struct reader reader = reader_on("\xff\xff\xff", 3);
    assert_int_equal(get_u32(&reader), 0);
    assert_int_equal(get_u8(&reader), 0);
    assert_null(get_view(&reader, 0));
    assert_true(get_blob(&reader).failed);
    get_text(&reader, text, sizeof text);
    assert_string_equal(text, "");
    assert_true(reader.failed);
}

static void a_count_above_its_limit_fails_the_reader(void **state) {
    (void)state;
    struct reader reader = reader_on((uint32_t[]){5, 6}, 8);
    assert_int_equal(get_count(&reader, 5), 5);
    assert_false(reader.failed);
    assert_int_equal(get_count(&reader, 5), 0);
    assert_true(reader.failed);
}

static void a_blob_ends_where_it_says_and_never_beyond_its_message(void **state) {
    (void)state;
    struct reader reader = reader_on("\1\0\0\0ab", 6);
    struct reader blob = get_blob(&reader);
    assert_int_equal(get_u16(&blob), 0);
    assert_true(blob.failed);
    assert_int_equal(get_u8(&reader), 'b');

    reader = reader_on("\xff\xff\xff\xffxy", 6);
    blob = get_blob(&reader);
    assert_true(reader.failed && blob.failed && !blob.left);
}

static void a_peers_text_is_cut_to_fit_and_cannot_steer_a_terminal(void **state) {
    (void)state;
    uint8_t bytes[32];
    char text[8];
    struct writer writer = writer_on(bytes, sizeof bytes);
    put_text(&writer, "a\x1b[2\n\x7fz and more");
    put_u8(&writer, 42);
    struct reader reader = reader_on(bytes, writer.used);
    get_text(&reader, text, sizeof text);
    assert_string_equal(text, "a?[2??z");
    assert_int_equal(get_u8(&reader), 42);
}

static void formatting_cuts_text_short(void **state) {
    (void)state;
    char text[8] = "-------";
    base_format(text, 6, "%d", 123);
    base_append(text, 6, "%s", "4567");
    base_append(text, 6, "%s", "8");
    assert_memory_equal(text, "12345\0-", sizeof text);
}

static void only_the_first_line_of_a_file_is_read(void **state) {
    (void)state;
    char line[16] = "stale";
    int fd = memfd_create("line", 0);
    assert_false(base_read_line(line, sizeof line, "/proc/self/fd/%d", fd));
    assert_string_equal(line, "");
    assert_int_equal(write(fd, "4: ACTIVE\nmore\n", 15), 15);
    assert_true(base_read_line(line, sizeof line, "/proc/self/fd/%d", fd));
    assert_string_equal(line, "4: ACTIVE");
    assert_true(base_read_line(line, 5, "/proc/self/fd/%d", fd));
    assert_string_equal(line, "4: A");
    close(fd);
    assert_false(base_read_line(line, sizeof line, "/proc/self/fd/%d", fd));
}

static void a_queue_keeps_its_order_and_reuses_its_room(void **state) {
    (void)state;
    struct queue queue = {0};
    for (uint32_t pushed = 0, taken = 0; pushed < 10000; pushed++) {
        assert_true(queue_push(&queue, &pushed, sizeof pushed));
        for (; queue_length(&queue) > pushed % 50 * sizeof pushed; taken++) {
            assert_memory_equal(queue_front(&queue), &taken, sizeof taken);
            queue_drop(&queue, sizeof taken);
        }
    }
    assert_in_range(queue.capacity, 200, 400);
    uint32_t length = queue_length(&queue);
    assert_null(queue_extend(&queue, UINT32_MAX));
    assert_int_equal(queue_length(&queue), length);
    queue_free(&queue);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(integers_are_little_endian_and_unpadded),
        cmocka_unit_test(a_writer_fails_for_good_and_writes_nothing_past_its_end),
        cmocka_unit_test(a_reader_fails_for_good_and_then_yields_zeros),
        cmocka_unit_test(a_count_above_its_limit_fails_the_reader),
        cmocka_unit_test(a_blob_ends_where_it_says_and_never_beyond_its_message),
        cmocka_unit_test(a_peers_text_is_cut_to_fit_and_cannot_steer_a_terminal),
        cmocka_unit_test(formatting_cuts_text_short),
        cmocka_unit_test(only_the_first_line_of_a_file_is_read),
        cmocka_unit_test(a_queue_keeps_its_order_and_reuses_its_room),
    };
    return RUN_TESTS(tests, argc, argv);
}
