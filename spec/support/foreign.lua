--- Runs before busted on another platform, where it lacks the C modules for its clock and its colours.
package.loaded.system = { gettime = os.clock, monotime = os.clock }
package.loaded.term = { isatty = function() return false end }
