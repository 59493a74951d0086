// These kernels find the lines of a text, validate them, and store the good ones as rows.
//
// A span is the SPAN_BYTES of text that one thread searches for newlines. A prefix sum over the
// spans' counts then tells each thread the number of its first line.

// Returns a mask with bit i set if byte i of the span is a newline. The text is padded to whole
// spans, so that a span is a single 16-byte load.
__device__ inline u32 newline_mask(const u8* text, i64 span, i64 size) {
    uint4 bytes = ((const uint4*)text)[span];
    u32 words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
    u32 mask = 0;
    for (int i = 0; i < SPAN_BYTES; i++) {
        u32 byte = (words[i / 4] >> (i % 4 * 8)) & 0xFF;
        mask |= (u32)(byte == '\n' && span * SPAN_BYTES + i < size) << i;
    }
    return mask;
}

// Counts the newlines in each span. `mask &= mask - 1` clears the lowest set bit.
KERNEL count_newlines(const u8* text, i64 size, int* counts) {
    FOR_EACH(span, (size + SPAN_BYTES - 1) / SPAN_BYTES) {
        int count = 0;
        for (u32 mask = newline_mask(text, span, size); mask; mask &= mask - 1) count++;
        counts[span] = count;
    }
}

// Fills `starts` with the first byte of each line, and then the end of the text. `totals` is the
// inclusive prefix sum of the newline counts.
KERNEL find_line_starts(const u8* text, i64 size, const int* totals, u32* starts) {
    FOR_EACH(span, (size + SPAN_BYTES - 1) / SPAN_BYTES) {
        if (span == 0) starts[0] = 0;
        int line = span ? totals[span - 1] : 0;
        if (line == totals[span]) continue;
        u32 mask = newline_mask(text, span, size);
        for (int i = 0; i < SPAN_BYTES; i++)
            if (mask >> i & 1) starts[++line] = span * SPAN_BYTES + i + 1;
    }
}

// These rules say how a line becomes a row. The fields' roles follow this struct in memory.
struct LineRules { i64 separator, short_hashes, pad_short_rows, dense_columns, fields; };

__device__ inline i64 role_of(const LineRules* rules, i64 field) {
    return ((const i64*)(rules + 1))[field];
}

// Reads the cell at `cursor`, and leaves `cursor` on the separator or newline that ends it.
__device__ inline i64 read_cell(const u8*& cursor, const LineRules* rules, i64 role) {
    const u8 *start = cursor, separator = rules->separator;
    while (*cursor != separator && *cursor != '\n') cursor++;
    return cell_key(start, cursor, role >= rules->dense_columns, rules->short_hashes);
}

// Returns the status of the line from `start` to its newline at `end`.
__device__ inline u8 line_status(const u8* start, const u8* end, const LineRules* rules) {
    if (end - start >= MAX_LINE_BYTES) return BAD_LINE;
    i64 cells = 0;
    bool is_good = true;
    for (const u8* cursor = start; cursor <= end; cursor++, cells++) {
        i64 role = cells < rules->fields ? role_of(rules, cells) : IGNORED_ROLE;
        is_good &= is_valid_for_role(read_cell(cursor, rules, role), role);
    }
    if (cells == rules->fields) return is_good ? COMPLETE_LINE : BAD_LINE;

    // A line with the wrong number of cells may still be blank, or be short and allowed padding.
    while (start < end && (is_blank(*start) || *start == rules->separator)) start++;
    if (start == end) return BLANK_LINE;
    for (i64 field = cells; field < rules->fields; field++)
        is_good &= is_valid_for_role(MISSING, role_of(rules, field));
    bool can_pad = is_good && rules->pad_short_rows && 1 < cells && cells < rules->fields;
    return can_pad ? SHORT_LINE : BAD_LINE;
}

// Each thread validates one line. `irregular_count` counts the short, blank and bad lines.
KERNEL check_lines(const u8* text, const u32* starts, i64 line_count, const LineRules* rules,
                   u8* statuses, u32* irregular_count) {
    FOR_EACH(line, line_count) {
        u8 status = line_status(text + starts[line], text + starts[line + 1] - 1, rules);
        statuses[line] = status;
        if (status != COMPLETE_LINE) atomicAdd(irregular_count, 1u);
    }
}

// Each thread stores one line that check_lines has accepted. Column c of row r goes to
// [c * stride + r].
KERNEL store_rows(const u8* text, const u32* starts, i64 line_count, const LineRules* rules,
                  i64 first_row, i64 stride, u8* labels, u32* keys, bool* missing) {
    FOR_EACH(line, line_count) {
        const u8* cursor = text + starts[line];
        i64 row = first_row + line;
        for (i64 field = 0; field < rules->fields; field++) {
            i64 role = role_of(rules, field);
            i64 key = read_cell(cursor, rules, role);
            // Skip a separator. A short line stays on its newline, so its other cells are empty.
            cursor += *cursor != '\n';
            if (role == LABEL_ROLE) labels[row] = key & 1;  // DENSE_ZERO_KEY is even.
            if (role < 0) continue;  // Only features have a role of 0 or more.
            keys[role * stride + row] = key == MISSING ? 0 : key;
            missing[role * stride + row] = key == MISSING;
        }
    }
}
