//! The fuzzer's bytes, read as choices. They turn to zeros when they run out.

use libfuzzer_sys::arbitrary::{Arbitrary, Unstructured};

pub struct Input<'d>(Unstructured<'d>);

impl<'d> Input<'d> {
    pub fn new(data: &'d [u8]) -> Self {
        Self(Unstructured::new(data))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'d> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    /// A number less than `end`, which is at most 256.
    pub fn below(&mut self, end: usize) -> usize {
        usize::from(self.any::<u8>()) % end
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One of `usual`, or now and then any value.
    pub fn mostly<T: Arbitrary<'d> + Default + Copy>(&mut self, usual: &[T]) -> T {
        match self.below(256) {
            choice @ ..240 => usual[choice % usual.len()],
            _ => self.any(),
        }
    }

    /// One of `known`, counted from the last, or now and then any value.
    pub fn recent(&mut self, known: &[u32]) -> u32 {
        match self.below(256) {
            choice @ ..240 if !known.is_empty() => known[known.len() - 1 - choice % known.len()],
            _ => self.any(),
        }
    }

    /// Changes a few bytes, or usually none.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.below(16).saturating_sub(11) {
            let at = usize::from(self.any::<u16>()).checked_rem(bytes.len());
            at.into_iter().for_each(|at| bytes[at] ^= self.any::<u8>());
        }
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.fill_buffer(&mut bytes).expect("it pads with zeros");
        bytes
    }

    /// An index that is 0, or just short of where a counter of some width wraps.
    pub fn first_index(&mut self) -> u32 {
        self.pick(&[0, 0xfd, 0xfffd, 0xff_fffd, 0x7fff_fffd, 0xffff_fffd])
    }
}
