#!/bin/bash
echo "$GREETING $(cat name)" > answer
