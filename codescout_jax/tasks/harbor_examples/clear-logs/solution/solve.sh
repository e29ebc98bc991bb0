#!/bin/bash
rm *.log
