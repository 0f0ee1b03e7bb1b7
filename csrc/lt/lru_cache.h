// A map that forgets its least recently used entries. Its owner does the locking.
#pragma once

#include <cstddef>
#include <list>
#include <unordered_map>
#include <utility>

namespace ltmatmul::lt {

template <typename Key, typename Value, typename Hash = std::hash<Key>>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // Marks the entry as used. The pointer holds until the cache next changes.
  Value* find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    order_.splice(order_.begin(), order_, found->second.position);
    return &found->second.value;
  }

  void put(const Key& key, Value value) {
    if (Value* existing = find(key)) {
      *existing = std::move(value);
      return;
    }
    std::list<const Key*> node(1);  // allocated first, so that a failure leaves both in step
    const auto entry = entries_.emplace(key, Entry{std::move(value), node.begin()}).first;
    node.front() = &entry->first;
    order_.splice(order_.begin(), node);
    trim();
  }

  template <typename Predicate>
  void erase_if(Predicate unwanted) {
    order_.remove_if([&](const Key* key) {
      if (!unwanted(*key)) return false;
      entries_.erase(entries_.find(*key));
      return true;
    });
  }

  void set_capacity(size_t capacity) {
    capacity_ = capacity;
    trim();
  }

  void clear() {
    order_.clear();
    entries_.clear();
  }

  [[nodiscard]] size_t size() const { return entries_.size(); }
  [[nodiscard]] size_t capacity() const { return capacity_; }

 private:
  struct Entry {
    Value value;
    typename std::list<const Key*>::iterator position;
  };

  void trim() {
    while (entries_.size() > capacity_) {
      entries_.erase(entries_.find(*order_.back()));
      order_.pop_back();
    }
  }

  size_t capacity_;
  std::list<const Key*> order_;  // most recently used first
  std::unordered_map<Key, Entry, Hash> entries_;
};

}  // namespace ltmatmul::lt
