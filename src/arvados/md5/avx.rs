//! Eight lanes in one AVX register.

use std::arch::asm;
use std::arch::x86_64::*;

use super::kernel::{Lanes, State, binary, run};

/// Exists only inside the functions below, which are called once the CPU is known to have AVX2.
#[derive(Clone, Copy)]
struct Eight(__m256i);

/// Does as [`super::kernel::compress`], which has checked the inputs, or returns false.
pub fn compress(states: &mut [State], inputs: &[&[u8]]) -> bool {
    let run = match (is_x86_feature_detected!("avx512vl"), states.len() > Eight::COUNT) {
        _ if !is_x86_feature_detected!("avx2") => return false,
        (true, false) => with_avx512::<Eight>,
        (true, true) => with_avx512::<(Eight, Eight)>,
        (false, false) => with_avx2::<Eight>,
        (false, true) => with_avx2::<(Eight, Eight)>,
    };
    // SAFETY: the CPU has the features of the function chosen, and the inputs have one length.
    unsafe { run(states, inputs) };
    true
}

#[target_feature(enable = "avx2")]
unsafe fn with_avx2<L: Lanes>(states: &mut [State], inputs: &[&[u8]]) {
    // SAFETY: the caller's promise.
    unsafe { run::<L>(states, inputs) }
}

/// The same source, of which the compiler makes single rotations and three-way logic.
#[target_feature(enable = "avx2,avx512vl")]
unsafe fn with_avx512<L: Lanes>(states: &mut [State], inputs: &[&[u8]]) {
    // SAFETY: the caller's promise.
    unsafe { run::<L>(states, inputs) }
}

/// Runs AVX2 intrinsics.
macro_rules! avx {
    ($body:expr) => {
        // SAFETY: there is an `Eight` only if the CPU has AVX2.
        unsafe { $body }
    };
}

/// Words `offset / 4` and the next three of each of eight messages, one word to a register.
#[inline(always)]
unsafe fn transpose(inputs: *const *const u8, offset: usize) -> [__m256i; 4] {
    macro_rules! row {
        ($lane:literal) => {{
            let low = *(*inputs.wrapping_add($lane)).wrapping_add(offset).cast::<[u8; 16]>();
            let high = *(*inputs.wrapping_add($lane + 4)).wrapping_add(offset).cast::<[u8; 16]>();
            let [low, high] = std::mem::transmute::<[[u8; 16]; 2], [__m128i; 2]>([low, high]);
            _mm256_set_m128i(high, low)
        }};
    }
    // SAFETY: the caller promises AVX2, and 16 bytes at `offset` of eight inputs.
    unsafe {
        let rows = [row!(0), row!(1), row!(2), row!(3)];
        let low =
            [_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])];
        let high =
            [_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])];
        [
            _mm256_unpacklo_epi64(low[0], low[1]),
            _mm256_unpackhi_epi64(low[0], low[1]),
            _mm256_unpacklo_epi64(high[0], high[1]),
            _mm256_unpackhi_epi64(high[0], high[1]),
        ]
    }
}

#[inline]
#[target_feature(enable = "avx")]
fn pin(mut words: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        asm!("/* {0} */", inout(ymm_reg) words, options(pure, nomem, nostack, preserves_flags))
    };
    words
}

impl Lanes for Eight {
    const COUNT: usize = 8;
    type Block = [[__m256i; 4]; 4];

    #[inline(always)]
    unsafe fn block(inputs: *const *const u8, offset: usize) -> Self::Block {
        // SAFETY: the caller's promise.
        unsafe {
            [
                transpose(inputs, offset),
                transpose(inputs, offset + 16),
                transpose(inputs, offset + 32),
                transpose(inputs, offset + 48),
            ]
        }
    }

    #[inline(always)]
    fn word<const INDEX: usize>(block: &Self::Block) -> Self {
        Self(block[INDEX / 4][INDEX % 4])
    }

    #[inline(always)]
    fn load(words: &[u32]) -> Self {
        Self(avx!(_mm256_loadu_si256(words[..Self::COUNT].as_ptr().cast())))
    }

    #[inline(always)]
    fn store(self, words: &mut [u32]) {
        avx!(_mm256_storeu_si256(words[..Self::COUNT].as_mut_ptr().cast(), self.0));
    }

    #[inline(always)]
    fn splat(word: u32) -> Self {
        Self(avx!(_mm256_set1_epi32(word.cast_signed())))
    }

    binary! {
        add: |left, right| Self(avx!(_mm256_add_epi32(left.0, right.0)));
        and: |left, right| Self(avx!(_mm256_and_si256(left.0, right.0)));
        or: |left, right| Self(avx!(_mm256_or_si256(left.0, right.0)));
        xor: |left, right| Self(avx!(_mm256_xor_si256(left.0, right.0)));
    }

    #[inline(always)]
    fn rotate(self, bits: u32) -> Self {
        let left = Self(avx!(_mm256_sllv_epi32(self.0, Self::splat(bits).0)));
        left.or(Self(avx!(_mm256_srlv_epi32(self.0, Self::splat(32 - bits).0))))
    }

    #[inline(always)]
    fn pin(self) -> Self {
        Self(avx!(pin(self.0)))
    }
}
