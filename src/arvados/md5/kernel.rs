//! MD5's compression function over several messages at once.
//!
//! Each step of MD5 needs the result of the one before, so one message leaves most of a core
//! idle. The steps are written once, over [`Lanes`], and run on as many messages as there are.

use std::arch::asm;

pub const BLOCK: usize = 64;
pub const MAX_LANES: usize = 16;
/// More messages than this do not fit the scalar registers.
const SCALAR_LANES: usize = 4;

pub type State = [u32; 4];
pub const INITIAL: State = [0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476];

/// Feeds each state its input. The inputs have one length, a multiple of [`BLOCK`].
pub fn compress(states: &mut [State], inputs: &[&[u8]]) {
    assert!(states.len() == inputs.len() && inputs.iter().all(|it| it.len() == inputs[0].len()));
    #[cfg(target_arch = "x86_64")]
    if states.len() > SCALAR_LANES && super::avx::compress(states, inputs) {
        return;
    }
    for (states, inputs) in states.chunks_mut(SCALAR_LANES).zip(inputs.chunks(SCALAR_LANES)) {
        // SAFETY: scalar lanes need no CPU feature, and the inputs' lengths were checked above.
        unsafe {
            match states.len() {
                1 => run::<u32>(states, inputs),
                2 => run::<(u32, u32)>(states, inputs),
                3 => run::<((u32, u32), u32)>(states, inputs),
                _ => run::<((u32, u32), (u32, u32))>(states, inputs),
            }
        }
    }
}

/// One 32-bit word of each of `COUNT` messages.
///
/// Nothing here loops over lanes, so that the kernel is fast with little help from the optimiser.
pub trait Lanes: Copy {
    const COUNT: usize;
    /// One block of each message.
    type Block;

    /// # Safety
    /// `inputs` points to `COUNT` pointers, each with a block to read at `offset`.
    unsafe fn block(inputs: *const *const u8, offset: usize) -> Self::Block;
    fn word<const INDEX: usize>(block: &Self::Block) -> Self;
    fn load(words: &[u32]) -> Self;
    fn store(self, words: &mut [u32]);
    fn splat(word: u32) -> Self;
    fn add(self, other: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn rotate(self, bits: u32) -> Self;
    /// Hides how the value was made, or the compiler would reorder the sums so that more of them
    /// wait for the previous step.
    fn pin(self) -> Self;
}

/// The steps of one round, with the four words changing places after each. The `add_` functions
/// leave as little as they can to do after `b`, the previous result, is known.
macro_rules! round {
    ($mix:ident, $block:ident, $a:ident $b:ident $c:ident $d:ident;) => {};
    ($mix:ident, $block:ident, $a:ident $b:ident $c:ident $d:ident;
     $index:literal $bits:literal $constant:literal, $($rest:tt)*) => {
        let sum = $a.add(L::word::<$index>(&$block)).add(L::splat($constant));
        $a = $mix(sum, $b, $c, $d).rotate($bits).add($b);
        round!($mix, $block, $d $a $b $c; $($rest)*);
    };
}

#[inline(always)]
fn not<L: Lanes>(word: L) -> L {
    word.xor(L::splat(!0))
}

#[inline(always)]
fn add_f<L: Lanes>(sum: L, b: L, c: L, d: L) -> L {
    sum.pin().add(c.xor(d).and(b).xor(d))
}

/// The two halves of G share no bit, so they can be added one at a time.
#[inline(always)]
fn add_g<L: Lanes>(sum: L, b: L, c: L, d: L) -> L {
    sum.add(not(d).and(c)).pin().add(b.and(d))
}

#[inline(always)]
fn add_h<L: Lanes>(sum: L, b: L, c: L, d: L) -> L {
    sum.pin().add(c.xor(d).pin().xor(b))
}

#[inline(always)]
fn add_i<L: Lanes>(sum: L, b: L, c: L, d: L) -> L {
    sum.pin().add(not(d).or(b).xor(c))
}

/// Spare lanes hash the first input again, and their results are dropped.
///
/// # Safety
/// The CPU has the features that `L` uses, and the inputs, at least one, have the same length.
#[inline(always)]
pub unsafe fn run<L: Lanes>(states: &mut [State], inputs: &[&[u8]]) {
    let mut pointers = [inputs[0].as_ptr(); MAX_LANES];
    let mut words = [[0; MAX_LANES]; 4];
    for (lane, (state, input)) in states.iter().zip(inputs).enumerate() {
        pointers[lane] = input.as_ptr();
        (0..4).for_each(|word| words[word][lane] = state[word]);
    }
    let (mut a, mut b) = (L::load(&words[0]), L::load(&words[1]));
    let (mut c, mut d) = (L::load(&words[2]), L::load(&words[3]));
    for index in 0..inputs[0].len() / BLOCK {
        // SAFETY: each pointer is to an input, and every input has this block.
        let block = unsafe { L::block(pointers.as_ptr(), index * BLOCK) };
        let before = (a, b, c, d);
        // The word, rotation and constant of each step, from RFC 1321.
        round!(add_f, block, a b c d;
            0 7 0xd76aa478, 1 12 0xe8c7b756, 2 17 0x242070db, 3 22 0xc1bdceee,
            4 7 0xf57c0faf, 5 12 0x4787c62a, 6 17 0xa8304613, 7 22 0xfd469501,
            8 7 0x698098d8, 9 12 0x8b44f7af, 10 17 0xffff5bb1, 11 22 0x895cd7be,
            12 7 0x6b901122, 13 12 0xfd987193, 14 17 0xa679438e, 15 22 0x49b40821,);
        round!(add_g, block, a b c d;
            1 5 0xf61e2562, 6 9 0xc040b340, 11 14 0x265e5a51, 0 20 0xe9b6c7aa,
            5 5 0xd62f105d, 10 9 0x02441453, 15 14 0xd8a1e681, 4 20 0xe7d3fbc8,
            9 5 0x21e1cde6, 14 9 0xc33707d6, 3 14 0xf4d50d87, 8 20 0x455a14ed,
            13 5 0xa9e3e905, 2 9 0xfcefa3f8, 7 14 0x676f02d9, 12 20 0x8d2a4c8a,);
        round!(add_h, block, a b c d;
            5 4 0xfffa3942, 8 11 0x8771f681, 11 16 0x6d9d6122, 14 23 0xfde5380c,
            1 4 0xa4beea44, 4 11 0x4bdecfa9, 7 16 0xf6bb4b60, 10 23 0xbebfbc70,
            13 4 0x289b7ec6, 0 11 0xeaa127fa, 3 16 0xd4ef3085, 6 23 0x04881d05,
            9 4 0xd9d4d039, 12 11 0xe6db99e5, 15 16 0x1fa27cf8, 2 23 0xc4ac5665,);
        round!(add_i, block, a b c d;
            0 6 0xf4292244, 7 10 0x432aff97, 14 15 0xab9423a7, 5 21 0xfc93a039,
            12 6 0x655b59c3, 3 10 0x8f0ccc92, 10 15 0xffeff47d, 1 21 0x85845dd1,
            8 6 0x6fa87e4f, 15 10 0xfe2ce6e0, 6 15 0xa3014314, 13 21 0x4e0811a1,
            4 6 0xf7537e82, 11 10 0xbd3af235, 2 15 0x2ad7d2bb, 9 21 0xeb86d391,);
        (a, b, c, d) = (a.add(before.0), b.add(before.1), c.add(before.2), d.add(before.3));
    }
    a.store(&mut words[0]);
    b.store(&mut words[1]);
    c.store(&mut words[2]);
    d.store(&mut words[3]);
    for (lane, state) in states.iter_mut().enumerate() {
        *state = words.map(|word| word[lane]);
    }
}

/// Defines methods that take two sets of lanes.
macro_rules! binary {
    ($($name:ident: |$left:ident, $right:ident| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $right: Self) -> Self {
            let $left = self;
            $body
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
pub(super) use binary;

impl Lanes for u32 {
    const COUNT: usize = 1;
    type Block = *const [[u8; 4]; 16];

    #[inline(always)]
    unsafe fn block(inputs: *const *const u8, offset: usize) -> Self::Block {
        // SAFETY: the caller's promise.
        unsafe { (*inputs).wrapping_add(offset).cast() }
    }

    #[inline(always)]
    fn word<const INDEX: usize>(block: &Self::Block) -> Self {
        // SAFETY: `block` was promised 64 bytes here, and `run` uses them before it returns.
        u32::from_le_bytes(unsafe { (**block)[INDEX] })
    }

    #[inline(always)]
    fn load(words: &[u32]) -> Self {
        words[0]
    }

    #[inline(always)]
    fn store(self, words: &mut [u32]) {
        words[0] = self;
    }

    #[inline(always)]
    fn splat(word: u32) -> Self {
        word
    }

    binary! {
        add: |left, right| left.wrapping_add(right);
        and: |left, right| left & right;
        or: |left, right| left | right;
        xor: |left, right| left ^ right;
    }

    #[inline(always)]
    fn rotate(self, bits: u32) -> Self {
        self.rotate_left(bits)
    }

    #[inline(always)]
    #[allow(asm_sub_register, reason = "the register is named only in a comment")]
    fn pin(mut self) -> Self {
        // SAFETY: there is no instruction.
        unsafe {
            asm!("/* {0} */", inout(reg) self, options(pure, nomem, nostack, preserves_flags))
        };
        self
    }
}

/// Two sets of lanes side by side, whose instructions the CPU overlaps.
impl<A: Lanes, B: Lanes> Lanes for (A, B) {
    const COUNT: usize = A::COUNT + B::COUNT;
    type Block = (A::Block, B::Block);

    #[inline(always)]
    unsafe fn block(inputs: *const *const u8, offset: usize) -> Self::Block {
        // SAFETY: the caller's promise covers the pointers of both.
        unsafe { (A::block(inputs, offset), B::block(inputs.wrapping_add(A::COUNT), offset)) }
    }

    #[inline(always)]
    fn word<const INDEX: usize>(block: &Self::Block) -> Self {
        (A::word::<INDEX>(&block.0), B::word::<INDEX>(&block.1))
    }

    #[inline(always)]
    fn load(words: &[u32]) -> Self {
        (A::load(words), B::load(&words[A::COUNT..]))
    }

    #[inline(always)]
    fn store(self, words: &mut [u32]) {
        self.0.store(words);
        self.1.store(&mut words[A::COUNT..]);
    }

    #[inline(always)]
    fn splat(word: u32) -> Self {
        (A::splat(word), B::splat(word))
    }

    binary! {
        add: |left, right| (left.0.add(right.0), left.1.add(right.1));
        and: |left, right| (left.0.and(right.0), left.1.and(right.1));
        or: |left, right| (left.0.or(right.0), left.1.or(right.1));
        xor: |left, right| (left.0.xor(right.0), left.1.xor(right.1));
    }

    #[inline(always)]
    fn rotate(self, bits: u32) -> Self {
        (self.0.rotate(bits), self.1.rotate(bits))
    }

    #[inline(always)]
    fn pin(self) -> Self {
        (self.0.pin(), self.1.pin())
    }
}
