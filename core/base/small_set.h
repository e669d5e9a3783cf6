#ifndef SHARDPLAN_CORE_BASE_SMALL_SET_H_
#define SHARDPLAN_CORE_BASE_SMALL_SET_H_

#include <bit>
#include <cstdint>
#include <initializer_list>

namespace shardplan {

// A set of integers or enum values below the bit width of Word. Iterates in
// ascending order.
template <typename T, typename Word = uint32_t>
class SmallSet {
 public:
  struct Iterator {
    T operator*() const { return static_cast<T>(std::countr_zero(rest)); }
    void operator++() { rest &= rest - 1; }
    bool operator==(const Iterator&) const = default;
    Word rest;
  };

  constexpr SmallSet() = default;
  constexpr SmallSet(std::initializer_list<T> values) {
    for (const T value : values) insert(value);
  }
  // The first `count` values.
  static constexpr SmallSet Below(int count) {
    return FromBits((uint64_t{1} << count) - 1);
  }

  constexpr void insert(T value) { bits_ |= Bit(value); }
  constexpr bool contains(T value) const { return (bits_ & Bit(value)) != 0; }
  constexpr bool empty() const { return bits_ == 0; }
  constexpr int size() const { return std::popcount(bits_); }
  Iterator begin() const { return {bits_}; }
  Iterator end() const { return {0}; }

  constexpr SmallSet& operator|=(SmallSet other) {
    bits_ |= other.bits_;
    return *this;
  }
  constexpr SmallSet operator-(SmallSet other) const {
    return FromBits(bits_ & ~other.bits_);
  }
  constexpr SmallSet operator|(SmallSet other) const {
    return FromBits(bits_ | other.bits_);
  }
  constexpr SmallSet operator&(SmallSet other) const {
    return FromBits(bits_ & other.bits_);
  }
  auto operator<=>(const SmallSet&) const = default;

  // Bit i says whether the set holds value i.
  constexpr Word bits() const { return bits_; }
  static constexpr SmallSet FromBits(uint64_t bits) {
    SmallSet set;
    set.bits_ = static_cast<Word>(bits);
    return set;
  }

 private:
  static constexpr Word Bit(T value) {
    return Word{1} << static_cast<int>(value);
  }

  Word bits_ = 0;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_BASE_SMALL_SET_H_
