// The rules for one cell of text. They repeat cpu/spellings.py, and tests compare the two.

const i64 MISSING = -1, BAD = -2;  // These are returned in place of a key.

__device__ inline bool is_blank(u8 byte) { return byte == ' ' || byte == '\t' || byte == '\r'; }
__device__ inline bool is_digit(u8 byte) { return (u32)(byte - '0') < 10; }
__device__ inline u8 lower(u8 byte) { return (u32)(byte - 'A') < 26 ? byte | 0x20 : byte; }

__device__ inline void trim(const u8*& start, const u8*& end) {
    while (start < end && is_blank(*start)) start++;
    while (start < end && is_blank(end[-1])) end--;
}

__device__ inline bool is_missing_word(const u8* start, const u8* end) {
    if (end - start > 7) return false;
    u64 code = 1;  // The leading 1 keeps the length in the number.
    for (; start < end; start++) code = code << 8 | lower(*start);
    const u64 words[] = {MISSING_WORD_CODES};
    bool found = false;
    for (u64 word : words) found |= code == word;
    return found;
}

// Returns -1 or 1, and moves `at` past the sign if there is one.
__device__ inline i64 read_sign(const u8*& at, const u8* end) {
    bool is_negative = at < end && *at == '-';
    at += is_negative || (at < end && *at == '+');
    return is_negative ? -1 : 1;
}

__device__ inline i64 append_digit(i64 value, u8 digit) {
    value = value * 10 + (digit - '0');
    return value < KEY_SPACE ? value : KEY_SPACE;
}

// Returns the value of a run of digits, capped at KEY_SPACE, and moves `at` past it.
__device__ inline i64 read_digits(const u8*& at, const u8* end) {
    i64 value = 0;
    for (; at < end && is_digit(*at); at++) value = append_digit(value, *at);
    return value;
}

// Returns the value of a cell such as 1.2E+05, or KEY_SPACE if it is no whole number. Its first
// digits lie from `first` to `point`. The exponent only moves the decimal point among the digits,
// so nothing is rounded.
__device__ inline i64 scientific_value(const u8* first, const u8* point, const u8* end) {
    const u8* last = point;
    i64 whole_digits = point - first, value = 0;
    if (*point == '.' || *point == ',') read_digits(++last, end);
    if (last < end) {
        const u8* at = last + 1;
        i64 sign = read_sign(at, end);
        if (lower(*last) != 'e' || at == end) return KEY_SPACE;
        whole_digits += sign * read_digits(at, end);
        if (at < end) return KEY_SPACE;
    } else if (last - point != 2 && last - point != 3) {
        return KEY_SPACE;  // 5,0 and 5,00 are five, but 5,000 may be thousands.
    }
    for (const u8* at = first; at < last; at++) {
        if (at == point) continue;
        if (whole_digits-- > 0) value = append_digit(value, *at);
        else if (*at != '0') return KEY_SPACE;
    }
    for (; whole_digits > 0 && 0 < value && value < KEY_SPACE; whole_digits--) value *= 10;
    return value;
}

__device__ inline i64 integer_key(const u8* at, const u8* end) {
    i64 sign = read_sign(at, end);
    const u8* first = at;
    i64 value = read_digits(at, end);
    const u8* point = at;
    if (point == first) return BAD;
    if (at < end && *at == '.')
        for (at++; at < end && *at == '0';) at++;
    if (at < end) value = scientific_value(first, point, end);
    i64 key = DENSE_ZERO_KEY + sign * value;
    return 0 <= key && key < KEY_SPACE ? key : BAD;
}

__device__ inline i64 hash_key(const u8* at, const u8* end, bool short_hashes) {
    // The prefix says that a short cell is hex, and not a decimal id.
    bool has_prefix = end - at > 2 && at[0] == '0' && lower(at[1]) == 'x';
    at += 2 * has_prefix;
    if (end - at > 8 || (end - at < 8 && !short_hashes && !has_prefix)) return BAD;
    u32 key = 0;
    for (; at < end; at++) {
        u32 digit = *at - '0', letter = (*at | 0x20) - 'a';
        if (digit > 9 && letter > 5) return BAD;
        key = key << 4 | (digit > 9 ? letter + 10 : digit);
    }
    return key;
}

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

__device__ inline bool suits_role(i64 key, i64 role) {
    if (role == BLANK_ROLE) return key == MISSING;
    if (role == LABEL_ROLE) return key == DENSE_ZERO_KEY || key == DENSE_ZERO_KEY + 1;
    return role == IGNORED_ROLE || key != BAD;
}
