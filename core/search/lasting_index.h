#ifndef SHARDPLAN_CORE_SEARCH_LASTING_INDEX_H_
#define SHARDPLAN_CORE_SEARCH_LASTING_INDEX_H_

#include <vector>

namespace shardplan {

// A view's buffer belongs to the tensor that it views, whose term must know for
// how long the view is read. So the variable that places a view may also
// promise that the buffer is *lasting*: held into the backward pass.
//
// This numbers the values of such a variable, or the labels of a port on it:
// first each of the `count` plain ones, then each again with the promise.
class LastingIndex {
 public:
  LastingIndex(int count, bool may_last) : count_(count), may_last_(may_last) {}

  int count() const { return count_; }
  bool may_last() const { return may_last_; }
  int size() const { return may_last_ ? 2 * count_ : count_; }

  // The number of a plain one's twin with the promise, if there is one.
  int Lasting(int plain) const { return may_last_ ? count_ + plain : plain; }
  // Of a row with an entry for each number, the part with the promise.
  template <typename T>
  T* Lasting(T* row) const {
    return row + Lasting(0);
  }

  // A table by number, of one by plain number.
  std::vector<double> Widen(std::vector<double> table) const {
    table.resize(size());
    for (int i = 0; i < count_; ++i) table[Lasting(i)] = table[i];
    return table;
  }

 private:
  int count_;
  bool may_last_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_LASTING_INDEX_H_
