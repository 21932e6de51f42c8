#include "kernel/schedules/sparse_product_sort.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace ferrule::kernel {
namespace {

constexpr DType kKey = DType::I32;
/// A block of this many vectors is sorted in registers.
constexpr int kBlockVectors = 8;

using Places = std::vector<int64_t>;

Places countFrom(int64_t first, int64_t count) {
  Places places(count);
  std::iota(places.begin(), places.end(), first);
  return places;
}

/// Keys in an even number of registers. A comparison leaves its results in whichever lanes cost the
/// fewest shuffles, and `places` records which place of the sequence each lane then stands for.
class Network {
 public:
  struct Vector {
    Reg keys;
    Places places;
  };

  Network(Builder& code, std::vector<Vector> vectors)
      : code_(code), vectors_(std::move(vectors)), lanes_(vectors_.front().keys.type.lanes) {}

  void sort() {
    for (int64_t run = 2; run <= lanes_ * std::ssize(vectors_); run *= 2) {
      compare(run - 1);
      merge(run / 2);
    }
  }

  /// Sorts each run of this length, which must be bitonic.
  void merge(int64_t run) {
    for (int64_t distance = run / 2; distance > 0; distance /= 2) compare(distance);
  }

  /// The vectors of the sequence, in order.
  Regs finish() {
    for (int64_t bit = lanes_ * std::ssize(vectors_) / 2; bit >= lanes_; bit /= 2) separate(bit);
    Regs sequence(vectors_.size());
    for (const Vector& vector : vectors_) {
      const int64_t number = vector.places.front() / lanes_;
      sequence[number] = pick(vector, vector, countFrom(number * lanes_, lanes_)).keys;
    }
    return sequence;
  }

 private:
  static bool holds(const Vector& vector, int64_t place) {
    return std::ranges::find(vector.places, place) != vector.places.end();
  }

  static Places flipped(Places places, int64_t mask) {
    for (int64_t& place : places) place ^= mask;
    return places;
  }

  Vector pick(const Vector& a, const Vector& b, const Places& places) {
    Places both = a.places;
    both.insert(both.end(), b.places.begin(), b.places.end());
    Places lanes;
    for (const int64_t place : places) {
      lanes.push_back(std::ranges::find(both, place) - both.begin());
    }
    return {code_.shuffle(a.keys, b.keys, lanes), places};
  }

  /// Of the places in two vectors, the half that `wanted` accepts. Those of `a` keep their lanes.
  static Places half(const Vector& a, const Vector& b, const std::function<bool(int64_t)>& wanted) {
    Places places = a.places;
    auto next = b.places.begin();
    for (int64_t& place : places) {
      if (wanted(place)) continue;
      next = std::find_if(next, b.places.end(), wanted);
      place = *next++;
    }
    return places;
  }

  /// Moves the first vector after number `i` that `fits` next to it, if there is one.
  bool pairUp(size_t i, const std::function<bool(const Vector&)>& fits) {
    const auto next = vectors_.begin() + static_cast<ptrdiff_t>(i) + 1;
    const auto found = std::find_if(next, vectors_.end(), fits);
    if (found == vectors_.end()) return false;
    std::rotate(next, found, found + 1);
    return true;
  }

  /// Orders the keys at each two places that differ by `mask`.
  void compare(int64_t mask) {
    for (size_t i = 0; i < vectors_.size(); i += 2) {
      const int64_t partner = vectors_[i].places.front() ^ mask;
      const bool across = pairUp(i, [&](const Vector& other) { return holds(other, partner); });
      Vector& a = vectors_[i];
      Vector& b = vectors_[i + 1];
      const auto isLower = [&](int64_t place) { return place < (place ^ mask); };
      const Vector first = across ? a : pick(a, b, half(a, b, isLower));
      const Vector second = pick(a, b, flipped(first.places, mask));
      Places lower = first.places;
      for (int64_t& place : lower) place = std::min(place, place ^ mask);
      a = {code_.min(first.keys, second.keys), lower};
      b = {code_.max(first.keys, second.keys), flipped(lower, mask)};
    }
  }

  /// Trades lanes until the places in each vector agree in `bit`, as they do in all higher bits.
  void separate(int64_t bit) {
    const auto isClear = [&](int64_t place) { return (place & bit) == 0; };
    const auto isMixed = [&](const Vector& vector) {
      return std::ranges::count_if(vector.places, isClear) % lanes_ != 0;
    };
    for (size_t i = 0; i < vectors_.size(); ++i) {
      if (!isMixed(vectors_[i])) continue;
      const int64_t partner = vectors_[i].places.front() ^ bit;
      const auto isNear = [&](const Vector& other) {
        return isMixed(other) && other.places.front() / (2 * bit) == partner / (2 * bit);
      };
      if (!pairUp(i, [&](const Vector& other) { return isNear(other) && holds(other, partner); })) {
        pairUp(i, isNear);
      }
      const Vector a = vectors_[i];
      const Vector b = vectors_[i + 1];
      const bool side = isClear(a.places.front());
      vectors_[i] = pick(a, b, half(a, b, [&](int64_t place) { return isClear(place) == side; }));
      vectors_[i + 1] =
          pick(a, b, half(b, a, [&](int64_t place) { return isClear(place) != side; }));
    }
  }

  Builder& code_;
  std::vector<Vector> vectors_;
  int64_t lanes_;
};

class SortWriter {
 public:
  SortWriter(const std::string& name, const Target& target)
      : code_(name, {Type::address(), Type{}}),
        vector_{kKey, target.lanes(kKey)},
        block_(code_.integer(sortPadding(target))),
        count_(code_.parameter(1)) {}

  Function write() {
    for (int i = 0; i < kBlockVectors; ++i) {
      code_.store(code_.constant(identity(ScalarOp::Min, kKey), vector_), vectorAt(count_, i));
    }
    code_.loop(code_.integer(0), count_, block_, [&](Reg first) { sortBlock(first, 2); });
    code_.when(code_.less(block_, count_), [&] {
      const Reg lastBlock = code_.div(code_.sub(count_, code_.integer(1)), block_);
      code_.loop(code_.integer(0), bitWidth(code_, lastBlock), code_.integer(1),
                 [&](Reg level) { mergeRuns(level); });
    });
    return code_.finish();
  }

 private:
  Reg vectorAt(Reg first, int64_t number = 0) {
    const Reg position = code_.add(first, code_.integer(number * vector_.lanes));
    return code_.offset(code_.parameter(0), position, byteSize(kKey));
  }

  void inRegisters(Reg first, int count, bool bitonic) {
    std::vector<Network::Vector> vectors;
    for (int64_t i = 0; i < count; ++i) {
      Places places = countFrom(i * vector_.lanes, vector_.lanes);
      // Unsorted keys can stand for any places, and neighbours are compared most often.
      if (!bitonic) {
        for (int64_t& place : places) place = place % vector_.lanes * count + i;
      }
      vectors.push_back({code_.load(vector_, vectorAt(first, i)), std::move(places)});
    }
    Network network(code_, std::move(vectors));
    bitonic ? network.merge(int64_t{count} * vector_.lanes) : network.sort();
    const Regs sequence = network.finish();
    for (int i = 0; i < count; ++i) code_.store(sequence[i], vectorAt(first, i));
  }

  /// With the smallest network, of at least this many vectors, that covers the block's real keys.
  void sortBlock(Reg first, int vectors) {
    if (vectors == kBlockVectors) return inRegisters(first, vectors, false);
    code_.when(
        code_.less(code_.integer(int64_t{vectors} * vector_.lanes), code_.sub(count_, first)),
        [&] { sortBlock(first, 2 * vectors); }, [&] { inRegisters(first, vectors, false); });
  }

  /// Merges each two neighbouring runs of `2^level` blocks.
  void mergeRuns(Reg level) {
    const Reg run = code_.apply(ScalarOp::ShiftLeft, {block_, level});
    compareHalves(run, true);
    code_.loop(code_.integer(0), level, code_.integer(1), [&](Reg step) {
      const Reg halvings = code_.add(step, code_.integer(1));
      compareHalves(code_.apply(ScalarOp::ShiftRight, {run, halvings}), false);
    });
    code_.loop(code_.integer(0), count_, block_,
               [&](Reg first) { inRegisters(first, kBlockVectors, true); });
  }

  /// Orders each key in the upper half of a run against the one `half` before it, or against its
  /// mirror image. Keys past the last count as infinite, so they would stay where they are.
  void compareHalves(Reg half, bool mirrored) {
    Places backwards = countFrom(0, vector_.lanes);
    std::ranges::reverse(backwards);
    const auto turned = [&](Reg keys) {
      return mirrored ? code_.shuffle(keys, keys, backwards) : keys;
    };
    code_.loop(half, count_, code_.add(half, half), [&](Reg middle) {
      const Reg end = code_.min(code_.add(middle, half), count_);
      code_.loop(middle, end, code_.integer(vector_.lanes), [&](Reg upper) {
        const Reg lower = mirrored ? vectorAt(code_.sub(code_.add(middle, middle), upper), -1)
                                   : vectorAt(code_.sub(upper, half));
        const Reg a = code_.load(vector_, lower);
        const Reg b = turned(code_.load(vector_, vectorAt(upper)));
        code_.store(code_.min(a, b), lower);
        code_.store(turned(code_.max(a, b)), vectorAt(upper));
      });
    });
  }

  Builder code_;
  Type vector_;
  Reg block_;
  Reg count_;
};

}  // namespace

Reg bitWidth(Builder& code, Reg number) {
  const Reg bits = code.bitcast(code.cast(number, DType::F64), DType::I64);
  return code.sub(code.apply(ScalarOp::ShiftRight, {bits, code.integer(52)}), code.integer(1022));
}

int64_t sortPadding(const Target& target) { return int64_t{kBlockVectors} * target.lanes(kKey); }

void sortKeys(Writer& writer, Reg keys, Reg count) {
  const std::string name = "sort_keys";
  const Environment& environment = writer.environment;
  environment.library.require(name, [&] { return SortWriter(name, environment.target).write(); });
  writer.code.call(name, {keys, count});
}

}  // namespace ferrule::kernel
