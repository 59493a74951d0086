// This header has the rules for one cell of text. They repeat those of cpu/text/cells.py, which
// describes the accepted forms, and the tests compare the two.

const i64 MISSING = -1, BAD = -2;  // These are returned in place of a key.
const int HASH_DIGITS = 8;
const int MAX_WORD_BYTES = 7;  // A word of this length and a leading 1 fill 64 bits.
const int LOWER_CASE_BIT = 0x20;

__device__ inline bool is_blank(u8 byte) { return byte == ' ' || byte == '\t' || byte == '\r'; }

// Values below the range wrap round as unsigned, so one comparison checks both of its ends.
__device__ inline bool is_digit(u8 byte) { return (u32)(byte - '0') < 10; }
__device__ inline u8 lower(u8 byte) {
    return (u32)(byte - 'A') < 26 ? byte | LOWER_CASE_BIT : byte;
}

__device__ inline void trim(const u8*& start, const u8*& end) {
    while (start < end && is_blank(*start)) start++;
    while (start < end && is_blank(end[-1])) end--;
}

// Returns whether the cell is one of schema.MISSING_WORDS, in any case.
__device__ inline bool is_missing_word(const u8* start, const u8* end) {
    if (end - start > MAX_WORD_BYTES) return false;
    u64 code = 1;  // The leading 1 preserves the word's length.
    for (; start < end; start++) code = code << 8 | lower(*start);
    const u64 words[] = {MISSING_WORD_CODES};
    bool is_match = false;
    for (u64 word : words) is_match |= code == word;
    return is_match;
}

// Returns -1 or 1, and moves `cursor` past the sign if there is one.
__device__ inline i64 read_sign(const u8*& cursor, const u8* end) {
    bool is_negative = cursor < end && *cursor == '-';
    cursor += is_negative || (cursor < end && *cursor == '+');
    return is_negative ? -1 : 1;
}

__device__ inline i64 append_digit(i64 value, u8 digit) {
    value = value * 10 + (digit - '0');
    return value < KEY_SPACE ? value : KEY_SPACE;
}

// Returns the value of a run of digits, capped at KEY_SPACE, and moves `cursor` past it.
__device__ inline i64 read_digits(const u8*& cursor, const u8* end) {
    i64 value = 0;
    for (; cursor < end && is_digit(*cursor); cursor++) value = append_digit(value, *cursor);
    return value;
}

// Returns the value of a cell such as 1.2E+05, or KEY_SPACE if it is not a whole number. The
// leading digits run from `first` to `point`. The exponent only moves the decimal point among the
// digits, so nothing is rounded.
__device__ inline i64 scientific_value(const u8* first, const u8* point, const u8* end) {
    const u8* mantissa_end = point;
    i64 whole_digits = point - first, value = 0;
    if (*point == '.' || *point == ',') read_digits(++mantissa_end, end);
    if (mantissa_end < end) {
        const u8* cursor = mantissa_end + 1;
        i64 sign = read_sign(cursor, end);
        if (lower(*mantissa_end) != 'e' || cursor == end) return KEY_SPACE;
        whole_digits += sign * read_digits(cursor, end);
        if (cursor < end) return KEY_SPACE;
    } else if (mantissa_end - point != 2 && mantissa_end - point != 3) {
        return KEY_SPACE;  // 5,0 and 5,00 are five, but 5,000 may be five thousand.
    }
    for (const u8* cursor = first; cursor < mantissa_end; cursor++) {
        if (cursor == point) continue;
        if (whole_digits-- > 0) value = append_digit(value, *cursor);
        else if (*cursor != '0') return KEY_SPACE;
    }
    for (; whole_digits > 0 && 0 < value && value < KEY_SPACE; whole_digits--) value *= 10;
    return value;
}

// Returns the key of an integer cell, or BAD if it is not an integer that fits in 32 bits.
__device__ inline i64 integer_key(const u8* cursor, const u8* end) {
    i64 sign = read_sign(cursor, end);
    const u8* first = cursor;
    i64 value = read_digits(cursor, end);
    const u8* point = cursor;
    if (point == first) return BAD;
    if (cursor < end && *cursor == '.')  // A fraction of zeros, as in 5.0, changes nothing.
        for (cursor++; cursor < end && *cursor == '0';) cursor++;
    if (cursor < end) value = scientific_value(first, point, end);
    i64 key = DENSE_ZERO_KEY + sign * value;
    return 0 <= key && key < KEY_SPACE ? key : BAD;
}

// Returns the value of a hex cell, or BAD. `short_hashes` allows fewer than eight digits.
__device__ inline i64 hash_key(const u8* cursor, const u8* end, bool short_hashes) {
    // The prefix shows that a short cell is hex, and not a decimal id.
    bool has_prefix = end - cursor > 2 && cursor[0] == '0' && lower(cursor[1]) == 'x';
    cursor += 2 * has_prefix;  // This skips the two bytes of 0x, if they are there.
    if (end - cursor > HASH_DIGITS) return BAD;
    if (end - cursor < HASH_DIGITS && !short_hashes && !has_prefix) return BAD;
    u32 key = 0;
    for (; cursor < end; cursor++) {
        u32 digit = *cursor - '0', letter = (*cursor | LOWER_CASE_BIT) - 'a';
        if (digit > 9 && letter > 5) return BAD;
        key = key << 4 | (digit > 9 ? letter + 10 : digit);
    }
    return key;
}

// Returns the key of the cell from `start` to `end`, or MISSING, or BAD.
__device__ inline i64 cell_key(const u8* start, const u8* end, bool is_hash, bool short_hashes) {
    trim(start, end);
    if (end - start >= 2 && *start == '"' && end[-1] == '"') {
        start++, end--;
        trim(start, end);
    }
    if (start == end) return MISSING;
    i64 key = is_hash ? hash_key(start, end, short_hashes) : integer_key(start, end);
    return key == BAD && is_missing_word(start, end) ? MISSING : key;
}

// Returns whether a result of cell_key is allowed in a field with this role.
__device__ inline bool is_valid_for_role(i64 key, i64 role) {
    if (role == BLANK_ROLE) return key == MISSING;
    if (role == LABEL_ROLE) return key == DENSE_ZERO_KEY || key == DENSE_ZERO_KEY + 1;
    return role == IGNORED_ROLE || key != BAD;
}
