// Finds the lines of a text, checks them, and stores the good ones as rows.

// Bit i tells whether byte i of the span is a newline. The text is padded to whole spans.
__device__ inline u32 newline_mask(const u8* text, i64 span, i64 size) {
    uint4 bytes = ((const uint4*)text)[span];
    u32 words[4] = {bytes.x, bytes.y, bytes.z, bytes.w}, mask = 0;
    for (int i = 0; i < SPAN_BYTES; i++)
        mask |= (u32)((words[i / 4] >> i % 4 * 8 & 0xFF) == '\n' && span * SPAN_BYTES + i < size) << i;
    return mask;
}

KERNEL count_newlines(const u8* text, i64 size, int* counts) {
    FOR_EACH(span, (size + SPAN_BYTES - 1) / SPAN_BYTES) {
        int count = 0;
        for (u32 mask = newline_mask(text, span, size); mask; mask &= mask - 1) count++;
        counts[span] = count;
    }
}

// `totals` is the inclusive prefix sum of the counts. `starts` gets the first byte of each line,
// and then the end of the text.
KERNEL place_lines(const u8* text, i64 size, const int* totals, u32* starts) {
    FOR_EACH(span, (size + SPAN_BYTES - 1) / SPAN_BYTES) {
        if (span == 0) starts[0] = 0;
        int line = span ? totals[span - 1] : 0;
        if (line == totals[span]) continue;
        u32 mask = newline_mask(text, span, size);
        for (int i = 0; i < SPAN_BYTES; i++)
            if (mask >> i & 1) starts[++line] = span * SPAN_BYTES + i + 1;
    }
}

// How a line becomes a row. The role of each field follows this struct in memory.
struct LineRules { i64 separator, short_hashes, pad_short_rows, dense_columns, fields; };

__device__ inline i64 role_of(const LineRules* rules, i64 field) { return ((const i64*)(rules + 1))[field]; }

// Reads the cell at `at`, and leaves `at` on the separator or newline that ends it.
__device__ inline i64 read_cell(const u8*& at, const LineRules* rules, i64 role) {
    const u8 *start = at, separator = rules->separator;
    while (*at != separator && *at != '\n') at++;
    return cell_key(start, at, role >= rules->dense_columns, rules->short_hashes);
}

__device__ inline u8 line_status(const u8* start, const u8* end, const LineRules* rules) {
    if (end - start >= MAX_LINE_BYTES) return BAD_LINE;
    i64 cells = 0;
    bool is_good = true;
    for (const u8* at = start; at <= end; at++, cells++) {
        i64 role = cells < rules->fields ? role_of(rules, cells) : IGNORED_ROLE;
        is_good &= suits_role(read_cell(at, rules, role), role);
    }
    if (cells == rules->fields) return is_good ? WHOLE_LINE : BAD_LINE;
    while (start < end && (is_blank(*start) || *start == rules->separator)) start++;
    if (start == end) return BLANK_LINE;
    for (i64 field = cells; field < rules->fields; field++) is_good &= suits_role(MISSING, role_of(rules, field));
    return is_good && rules->pad_short_rows && 1 < cells && cells < rules->fields ? SHORT_LINE : BAD_LINE;
}

// A thread checks a line. `irregular` counts the lines that are not whole rows.
KERNEL check_lines(const u8* text, const u32* starts, i64 lines, const LineRules* rules, u8* statuses, u32* irregular) {
    FOR_EACH(line, lines) {
        u8 status = statuses[line] = line_status(text + starts[line], text + starts[line + 1] - 1, rules);
        if (status != WHOLE_LINE) atomicAdd(irregular, 1u);
    }
}

// A thread stores a line that check_lines has passed. Column c of row r goes to [c * stride + r].
KERNEL store_rows(const u8* text, const u32* starts, i64 lines, const LineRules* rules, i64 first_row, i64 stride,
                  u8* labels, u32* keys, bool* missing) {
    FOR_EACH(line, lines) {
        const u8* at = text + starts[line];
        i64 row = first_row + line;
        for (i64 field = 0; field < rules->fields; field++) {
            i64 role = role_of(rules, field), key = read_cell(at, rules, role);
            at += *at != '\n';  // A short line stays on its newline, so its other cells are empty.
            if (role == LABEL_ROLE) labels[row] = key & 1;
            if (role < 0) continue;
            keys[role * stride + row] = key == MISSING ? 0 : key;
            missing[role * stride + row] = key == MISSING;
        }
    }
}
