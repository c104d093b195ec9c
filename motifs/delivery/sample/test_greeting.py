import unittest

from greeting import greet


class Greeting(unittest.TestCase):
    def test_names_who_is_greeted(self):
        self.assertEqual(greet("world"), "Hello, world!")
