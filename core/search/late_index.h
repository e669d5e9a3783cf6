// The variable that places a node may also say how its results come to be there
// *late*, in the backward pass. For a node that can be replayed, the bit is set
// if it runs again. A view's buffer belongs to the tensor that it views, whose
// term must know for how long it is read; there the bit is set if the view is
// needed late at all.
//
// This numbers the values of such a variable, or the labels of a port on it:
// first each of the `count` plain ones, then each again with the bit.
#ifndef SHARDPLAN_CORE_SEARCH_LATE_INDEX_H_
#define SHARDPLAN_CORE_SEARCH_LATE_INDEX_H_

namespace shardplan {

class LateIndex {
 public:
  LateIndex(int count, bool has_bit) : count_(count), has_bit_(has_bit) {}

  int count() const { return count_; }
  bool has_bit() const { return has_bit_; }
  int size() const { return has_bit_ ? 2 * count_ : count_; }

  // The number of a plain one's twin with the bit, if there is one.
  int Late(int plain) const { return has_bit_ ? count_ + plain : plain; }
  // Of a row with an entry for each number, the part with the bit.
  template <typename T>
  T* Late(T* row) const {
    return row + Late(0);
  }

 private:
  int count_;
  bool has_bit_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_LATE_INDEX_H_
