// This kernel looks codes up in a table and packs the results, lowest bit first, as Parquet does.
//
// Each thread gathers all the codes that overlap one 32-bit word of output. No two threads write to
// the same word, so no atomic operations are needed.

// A segment is one run of output, which starts at `first_word`. It has `count` codes of `width`
// bits, made from the codes of `source` from index `first` on. packing.py fills in these fields.
struct Segment {
    const u32* source;
    i64 source_width, first, count;
    const u32* table;  // If this is null, the codes stay as they are.
    i64 width, first_word;
};

// Returns one packed code. It may straddle two words, and only then is the second word read.
__device__ inline u32 read_code(const u32* words, i64 width, i64 index) {
    if (width == 8) return ((const u8*)words)[index];  // Flags and labels need not be aligned.
    i64 bit = index * width;
    i64 shift = bit & 31;
    u64 window = words[bit >> 5];
    if (shift + width > 32) window |= (u64)words[(bit >> 5) + 1] << 32;
    return window >> shift & ((1ull << width) - 1);
}

// Fills `size` words of output from `count` segments. Words between the segments become 0.
KERNEL look_up_and_pack(const Segment* segments, i64 count, u32* words, i64 size) {
    FOR_EACH(word, size) {
        // A binary search finds the last segment that starts at or before this word.
        i64 low = 0;
        for (i64 high = count; high - low > 1;) {
            i64 middle = (low + high) / 2;
            if (segments[middle].first_word <= word) low = middle;
            else high = middle;
        }
        Segment segment = segments[low];
        i64 first_bit = (word - segment.first_word) * 32;
        u32 packed = 0;
        if (first_bit >= 0)
            for (i64 row = first_bit / segment.width;
                 row < segment.count && row * segment.width < first_bit + 32; row++) {
                u32 code = read_code(segment.source, segment.source_width, segment.first + row);
                if (segment.table) code = segment.table[code];
                // The shift is negative for a code that began in the previous word.
                int shift = row * segment.width - first_bit;
                packed |= shift < 0 ? code >> -shift : code << shift;
            }
        words[word] = packed;
    }
}
